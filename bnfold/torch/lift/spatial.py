"""Read a pad, a slice, a pool or a resize as what a merge can take in: a filter or a resampling."""

import math

import numpy as np

from bnfold.core import ops
from bnfold.core.layer import Window
from bnfold.torch.trace.calls import Call


def pad_filter(call: Call, flaw: str | None = None) -> ops.Filter | None:
    if not call.is_fixed("pad", "padding"):
        return None
    listed = call.named.get("pad") or call.named.get("padding") or []
    pairs = enumerate(zip(listed[::2], listed[1::2], strict=True))
    amounts = {-1 - position: pair for position, pair in pairs if any(pair)}
    return ops.pad_filter(amounts)._replace(flaw=flaw)


def slice_filter(call: Call, axis: int) -> ops.Filter | None:
    named = call.named
    if call.name != "slice" or not call.is_fixed("start", "end", "step"):
        return None
    end = ops.TO_THE_END if named["end"] is None else min(named["end"], ops.TO_THE_END)
    bounds = named["start"] or 0, end, named["step"]
    if bounds == (0, ops.TO_THE_END, 1):
        return ops.slice_filter({})
    return ops.slice_filter({axis: bounds})


def _per_axis(call: Call, name: str, rank: int) -> tuple[int, ...]:
    given = call.named[name]
    if name == "stride" and not given:
        given = call.named["kernel_size"]
    return tuple(np.broadcast_to(given, rank).tolist())


def pool_filter(call: Call, rank: int) -> ops.Filter | None:
    if call.symbolic or call.named["ceil_mode"] or call.named.get("divisor_override"):
        return None
    pads = _per_axis(call, "padding", rank)
    window = Window(_per_axis(call, "stride", rank), (1,) * rank, pads, pads)
    flaw = None
    if any(pads) and not call.named["count_include_pad"]:
        flaw = ops.UNCOUNTED_PADDING
    return ops.Filter(_per_axis(call, "kernel_size", rank), window, flaw)


def resampling(call: Call, rank: int) -> ops.Resampling:
    """Of an average pool or a resize over `rank` axes."""
    if call.symbolic:
        return ops.Resampling()
    if "stride" in call.named:
        return ops.Resampling(1 / math.prod(_per_axis(call, "stride", rank)))
    if call.named.get("scale_factors"):
        return ops.Resampling(math.prod(call.named["scale_factors"]))
    if np.all(np.equal(call.named["output_size"], 1)):
        return ops.GLOBAL_POOLING
    return ops.Resampling()
