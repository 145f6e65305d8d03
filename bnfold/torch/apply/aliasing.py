"""Decide where a removed norm must leave a copy behind.

A BatchNorm returns a new, dense tensor. Once it is folded, `z` and `y` here would be one tensor:

    y = conv(x)
    z = norm(y)
    z.relu_()     # this must not change y, if y is read again
    z.view(-1)    # this needs a dense layout, which a slice of y would not have

In either case the norm becomes a `clone`. This is decided on the `Trace` of the examples, in which
a `Call` is one operator, an `Activation` one tensor, and a `Memory` the storage that views share.
"""

import torch

from bnfold.torch.forwards import FORMATS
from bnfold.torch.lift import layers, table
from bnfold.torch.trace.calls import Activation, Call, Memory, Trace

_MAY_ALIAS = frozenset({"reshape", "reshape_as", "flatten", "contiguous", "to", "type_as"})
"""Operators that copy at some sizes and return a view at others."""

_STRICT_VIEWS = frozenset({"view", "view_as", "_unsafe_view", "as_strided", "view_as_complex"})
"""Views that fail, or mean something else, when their input has other strides."""

_ANY_LAYOUT = frozenset({"matmul", "bmm", "contiguous"})
"""Like a layer, these take any strides and do not hand them on."""


def needed_copies(trace: Trace, norms: list[list[Call]]) -> dict[Call, torch.memory_format]:
    """Find the norms that must leave a copy.

    Args:
        trace: The recorded model.
        norms: The calls that make up each removed norm.

    Returns:
        The memory format of each copy, by the first call of its norm.
    """
    last_calls = {calls[0]: calls[-1] for calls in norms}
    aliases: dict[Memory, list[Memory]] = {}  # the storages that may be one after the fold
    copies = {}
    for call in trace.calls:
        is_norm = call in last_calls
        if not is_norm and not (call.name in _MAY_ALIAS and call.inputs):
            continue
        last = last_calls.get(call, call)
        source = call.inputs[0].memory
        result = last.outputs[0].memory
        input_aliases = aliases.setdefault(source, [source])
        result_aliases = aliases.setdefault(result, [result])
        if is_norm:
            layout = _needed_layout(call.inputs[0], last.outputs[0])
            spoils_result = _clobbers(input_aliases, result_aliases, last.time)
            spoils_input = _clobbers(result_aliases, input_aliases, last.time)
            if spoils_result or spoils_input or layout is not None:
                copies[call] = torch.preserve_format if layout is None else layout
                continue
        if input_aliases is not result_aliases:  # the two may now share their storage
            input_aliases += result_aliases
            aliases.update(dict.fromkeys(result_aliases, input_aliases))
    return copies


def _clobbers(written: list[Memory], needed: list[Memory], since: int) -> bool:
    """Whether a write after `since` would spoil a tensor that is still needed.

    A time is a position in the trace. An external storage is visible outside the model's call, so
    it is needed for ever.
    """
    times = [time for memory in written for time in memory.write_times if time > since]
    if any(memory.may_be_written for memory in written):  # by code that the examples did not run
        times.append(since + 1)
    if not times:
        return False
    return any(memory.is_external or memory.last_read >= min(times) for memory in needed)


def _needed_layout(source: Activation, result: Activation) -> torch.memory_format | None:
    """The memory format of a norm's result, if a reader needs it and the norm's input lacks it."""
    strides = result.strides
    is_dense = source.strides == strides and not _may_have_gaps(source)
    if is_dense or not _layout_matters(result):
        return None
    # Any number above 1 can stand in for an unknown size.
    shape = [size if isinstance(size, int) else 2 for size in result.shape or ()]
    sample = torch.empty_strided(shape, strides, device="meta")
    dense = (layout for layout in FORMATS.values() if sample.is_contiguous(memory_format=layout))
    return next(dense, torch.preserve_format)


def _may_have_gaps(value: Activation) -> bool:
    """Whether it is a view such as a slice, which in a batch of one can look dense by chance."""
    maker = value.maker  # the call that gave it
    while maker is not None and maker.inputs:
        source = maker.inputs[0]
        if source.memory is not value.memory:
            return False
        if not maker.is_in_place and maker.name not in table.RESHAPES:
            return True
        maker = source.maker
    return False


def _layout_matters(start: Activation) -> bool:
    """Whether a later reader depends on the value's strides, which most operators hand on."""
    stack = [start]
    seen = {start}
    while stack:
        value = stack.pop()
        # These mark a tensor that code outside the trace may read, such as a result of the model.
        if value.pinned or value.pinned_for_folds:
            return True
        for reader in value.users:
            if (
                reader.name in _STRICT_VIEWS
                or reader.is_outside_python
                or reader.is_custom_operator
            ):
                return True
            if layers.layer_operands(reader) is None and reader.name not in _ANY_LAYOUT:
                stack += [output for output in reader.outputs if output not in seen]
                seen.update(reader.outputs)
    return False
