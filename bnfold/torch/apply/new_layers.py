"""Describe the layers that a plan adds, and check that PyTorch can run them.

A layer is added for a `Merge`, whose `replaced` nodes become one layer, and for a `Kept` BatchNorm
that the `leftover` option spells with other operators. Each node's `source` lists its recorded
operators (`Call`s). A layer's *spec* is JSON data, such as

    {"type": "linear", "inputs": 16, "outputs": 4, "bias": True}
"""

from collections.abc import Iterable
from typing import Any

from bnfold.core.graph import Node, Value
from bnfold.core.layer import Layer
from bnfold.core.plan import Kept, Merge, NotMerged
from bnfold.options import Leftover
from bnfold.torch.lift.affines import NORMS
from bnfold.torch.trace.calls import Activation, Call, rank

_MAX_SPATIAL = 3


def calls_of(nodes: list[Node]) -> list[Call]:
    return [call for node in nodes for call in node.source]


def check_merge(merge: Merge, read_last: Iterable[Value]) -> None:
    """Raise `NotMerged` unless PyTorch's layers can take the place of the merged operators.

    `read_last` are the old values that will be read where the last of those operators was.
    """
    for node in merge.layers:
        layer = node.op
        assert isinstance(layer, Layer) and layer.window is not None
        for extra, stride in zip(_extra_padding(layer), layer.window.strides, strict=True):
            # A layer whose weight has its inputs first is a transposed convolution.
            is_output_padding = layer.inputs_first and 0 < extra < stride
            if extra and not is_output_padding:
                raise NotMerged("one layer would need uneven padding")

    calls = calls_of(merge.replaced)
    # An in-place write may only hit memory that these operators allocate themselves.
    own = {call.outputs[0].memory for call in calls if not call.is_in_place}
    # The result of a view has the memory of its input, which is not their own.
    own -= {value.memory for value in merge.inputs if isinstance(value, Activation)}
    if any(call.is_in_place and call.outputs[0].memory not in own for call in calls):
        raise NotMerged("they write in place to a tensor that is not their own")

    end = max(call.time for call in calls)  # a time is a position in the trace
    for value in read_last:
        if not isinstance(value, Activation):  # which is a tensor that the trace has recorded
            raise NotMerged("a constant is added with them")
        if any(value.time < time <= end for time in value.memory.write_times):
            raise NotMerged("one of their inputs is overwritten before they end")


def _extra_padding(layer: Layer) -> list[int]:
    """How much more the layer pads at the start of each axis than at its end."""
    assert layer.window is not None
    pads = zip(layer.window.pads_begin, layer.window.pads_end, strict=True)
    return [begin - end for begin, end in pads]


def layer_spec(layer: Layer) -> dict[str, Any]:
    """The spec of a merged layer."""
    window = layer.window
    assert window is not None
    spec = {"inputs": layer.in_channels, "outputs": layer.out_channels, "bias": layer.has_bias}
    if not window.strides:
        return {"type": "linear", **spec}
    convolution = {
        "kernel": list(layer.weight_shape[2:]),
        "stride": list(window.strides),
        "padding": list(window.pads_begin),
        "dilation": list(window.dilations),
        "groups": layer.groups,
    }
    if not layer.inputs_first:  # it is not transposed
        return {"type": "conv", **spec, **convolution}
    convolution["output_padding"] = _extra_padding(layer)
    return {"type": "conv_transpose", **spec, **convolution}


def leftover_spec(kept: Kept, form: Leftover) -> dict[str, Any] | None:
    """The spec of what replaces a BatchNorm that stays, or None if it must stay as it is.

    That is a depthwise 1×1 convolution if `form` asks for one and the channels come second. Else it
    is an "affine": a multiplication and an addition. `kept.affine` holds the norm's scale and
    shift, or is None if those are unknown or too large for its number type.
    """
    if form == "keep" or kept.affine is None or kept.affine.channels is None:
        return None
    axis, channels = kept.affine.channels
    spatial = -1 - axis  # The axis counts from the end, so this many axes follow the channels.
    # `kept.calls` has a node for each time that the norm ran.
    ranks = {rank(node.inputs[0].shape) for node in kept.calls}
    if form == "affine" or ranks != {spatial + 2} or not 0 < spatial <= _MAX_SPATIAL:
        # A norm operator has its channels second at any rank. Plain arithmetic counts from the end.
        is_operator = kept.calls[0].source[0].name in NORMS
        return {"type": "affine", "outputs": channels, "axis": 1 if is_operator else axis}
    sizes = {"inputs": channels, "outputs": channels, "groups": channels, "bias": True}
    window = {key: [1] * spatial for key in ("kernel", "stride", "dilation")}
    return {"type": "conv", **sizes, **window, "padding": [0] * spatial}
