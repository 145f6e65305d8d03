"""Decide where a removed norm must leave a copy behind.

A BatchNorm returns a new, dense tensor. Handing its input on instead is wrong if either is later written in
place while the other is still needed, and it breaks a `.view` that relied on the dense layout.
"""

import torch

from bnfold.core.graph import Value
from bnfold.torch.forwards import FORMATS
from bnfold.torch.lift import table, weighted
from bnfold.torch.trace.calls import Call, Memory, Trace

_MAY_ALIAS = frozenset({"reshape", "reshape_as", "flatten", "contiguous", "to", "type_as"})
"""Operators that copy at some sizes and return a view at others."""


def needed_copies(trace: Trace, norms: list[list[Call]]) -> dict[Call, str]:
    """The norms that must be replaced by a copy, by their first call, each with the copy's memory format."""
    by_first = {calls[0]: calls for calls in norms}
    groups: dict[Memory, list[Memory]] = {}
    copies: dict[Call, str] = {}
    for call in trace.calls:
        if call not in by_first and not (call.name in _MAY_ALIAS and call.inputs):
            continue
        last = by_first.get(call, [call])[-1]
        memories = (trace.facts[value].memory for value in (call.inputs[0], last.outputs[0]))
        before, after = (groups.setdefault(memory, [memory]) for memory in memories)
        if call in by_first and (layout := _needed_layout(trace, call.inputs[0], last.outputs[0])):
            copies[call] = layout
        elif call in by_first and (
            _clobbers(before, after, last.time) or _clobbers(after, before, last.time)
        ):
            copies[call] = "preserve_format"
        elif before is not after:
            before += after
            groups.update(dict.fromkeys(after, before))
    return copies


def _clobbers(written: list[Memory], needed: list[Memory], since: int) -> bool:
    """Whether a write after `since` would spoil a tensor that is still needed."""
    times = [time for memory in written for time in memory.writes if time > since]
    if any(memory.may_be_written for memory in written):
        times.append(since + 1)
    if not times:
        return False
    return any(memory.is_external or memory.last_read >= min(times) for memory in needed)


def _needed_layout(trace: Trace, source: Value, result: Value) -> str | None:
    strides = trace.facts[result].strides
    is_dense = trace.facts[source].strides == strides and not _may_have_gaps(trace, source)
    if is_dense or not _layout_matters(trace, result):
        return None
    shape = [size if isinstance(size, int) else 2 for size in result.shape or ()]
    sample = torch.empty_strided(shape, strides, device="meta")
    dense = (name for name, layout in FORMATS.items() if sample.is_contiguous(memory_format=layout))
    return next(dense, "preserve_format")


def _may_have_gaps(trace: Trace, value: Value) -> bool:
    """Whether the value is a view that may not be dense. A slice can look dense by chance, as in a batch of one."""
    while (maker := trace.facts[value].maker) is not None and maker.inputs:
        if trace.facts[maker.inputs[0]].memory is not trace.facts[value].memory:
            return False
        if not maker.writes and maker.name not in table.RESHAPES:
            return True
        value = maker.inputs[0]
    return False


def _layout_matters(trace: Trace, start: Value) -> bool:
    """Whether a later reader depends on the value's strides. Most operators hand them on, so look up to a layer."""
    stack, seen = [start], {start}
    while stack:
        value = stack.pop()
        if value.pinned or value.fixed:
            return True
        for reader in trace.facts[value].readers:
            if reader.name in table.STRICT_VIEWS or reader.is_hidden or "::" in reader.name:
                return True
            if weighted.layer_operands(reader) is None and reader.name not in (
                "matmul",
                "bmm",
                "contiguous",
            ):
                stack += [output for output in reader.outputs if output not in seen]
                seen.update(reader.outputs)
    return False
