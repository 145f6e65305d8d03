"""Fit a branch merge into the smallest module that holds all of its branches."""

from functools import partial
from typing import Any

from bnfold.core.graph import Node
from bnfold.core.layer import Layer
from bnfold.core.ops import Sum
from bnfold.core.plan import Merge, NotMerged
from bnfold.torch.apply.programs import (
    CALLS_DIFFER,
    KEEPS_CLASS,
    READS_SIZES,
    Action,
    NotExpressible,
    Writer,
    skip,
    write_program,
)
from bnfold.torch.trace.calls import Call, Frame, Trace
from bnfold.torch.trace.record import Recorder


def calls_of(nodes: list[Node]) -> list[Call]:
    return [call for node in nodes for call in node.source]


def host_of(merge: Merge) -> Frame:
    first, *others = calls_of(merge.replaced)
    lineages = [set(call.frame.lineage()) for call in others]
    return next(
        frame for frame in first.frame.lineage() if all(frame in lineage for lineage in lineages)
    )


def opened_modules(merge: Merge) -> set[str]:
    """The modules whose forward the merge takes apart: the host, and those between it and the branches."""
    host = host_of(merge)
    frames = {
        frame
        for call in calls_of(merge.replaced)
        for frame in call.frame.lineage()
        if host in frame.lineage()
    }
    return {frame.path for frame in frames if frame.path is not None}


def merge_actions(merge: Merge, name: str) -> dict[Call, Action]:
    """Call the new layer, a child named `name`, in place of the branches."""
    actions: dict[Call, Action] = {}
    for site in merge.sites:
        actions.update(dict.fromkeys(calls_of(site.replaced), skip))
        # The layer runs where its input was first read, since the input may be overwritten later.
        first = next(node for node in site.replaced if site.layer.inputs[0] in node.inputs).source[
            0
        ]
        last = site.replaced[-1].source[-1]
        actions[first] = partial(_write_layer, site, name)
        actions[last] = partial(_write_remainder, site, actions[last])
    return actions


def _write_layer(site: Merge, name: str, writer: Writer) -> None:
    if any(call.frame.reads_sizes for call in calls_of(site.replaced)) or writer.frame.reads_sizes:
        raise NotExpressible(READS_SIZES)
    writer.add(site.layer.outputs[0], call=name, args=[writer.place(site.layer.inputs[0])])


def _write_remainder(site: Merge, before: Action, writer: Writer) -> None:
    before(writer)
    if site.remainder is not None:
        assert isinstance(site.remainder.op, Sum)
        total, *others = site.remainder.inputs
        for value, weight in zip(others, site.remainder.op.weights[1:], strict=True):
            args = [writer.place(total), writer.place(value)]
            total = site.remainder.outputs[0]
            writer.add(total, op="add" if weight > 0 else "sub", args=args)


def layer_spec(layer: Layer) -> dict[str, Any]:
    """The arguments of the module that computes a merged layer."""
    assert layer.window is not None
    sizes = {"inputs": layer.in_channels, "outputs": layer.out_channels, "bias": layer.has_bias}
    if not layer.window.strides:
        return {"type": "linear", **sizes}
    return {
        "type": "conv",
        **sizes,
        "kernel": list(layer.weight_shape[2:]),
        "stride": list(layer.window.strides),
        "padding": list(layer.window.pads_begin),
        "dilation": list(layer.window.dilations),
        "groups": layer.groups,
    }


class MergeFilter:
    """Tells the planner whether a merge can be written into the module, and remembers those that it allowed."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hosts: dict[str, str] = {}
        """For each module that a merge has opened, the module whose program it became part of."""

    def __call__(self, merge: Merge) -> bool:
        """Raises `NotMerged` with the cause where the module cannot be rewritten."""
        for site in merge.sites:
            check_writable(site, self._recorder.trace)
        host, frames = host_of(merge).path, [host_of(site) for site in merge.sites]
        if host is None:
            raise NotMerged("they run outside any module's forward")
        if len(set(frames)) < len(frames) or set(frames) != set(self._recorder.trace.frames[host]):
            raise NotMerged(CALLS_DIFFER)
        if any(_recipe(site) != _recipe(merge) for site in merge.sites):
            raise NotMerged(CALLS_DIFFER)
        opened = opened_modules(merge)
        if any(self._hosts.get(path, host) != host for path in opened):
            raise NotMerged("their block is part of another merge")
        if not self._recorder.patched.isdisjoint(opened):
            raise NotMerged(KEEPS_CLASS)
        try:
            write_program(self._recorder, host, merge_actions(merge, "merged"))
        except NotExpressible as cause:
            raise NotMerged(str(cause)) from None
        self._hosts.update(dict.fromkeys(opened, host))
        return True


def check_writable(merge: Merge, trace: Trace) -> None:
    """Raises `NotMerged` unless one PyTorch layer can stand for the branches, in a module or a graph."""
    if not merge.is_one_layer:
        raise NotMerged("they would need more than one new layer")
    layer, facts, calls = merge.layer.op, trace.facts, calls_of(merge.replaced)
    assert isinstance(layer, Layer) and layer.window is not None
    if layer.window.pads_begin != layer.window.pads_end or min((0, *layer.window.pads_end)) < 0:
        raise NotMerged("one layer would need uneven padding")
    own = {facts[call.outputs[0]].memory for call in calls if not call.writes}
    if any(call.writes and facts[call.outputs[0]].memory not in own for call in calls):
        raise NotMerged("they write in place to a tensor that is not their own")
    for value in merge.remainder.inputs[1:] if merge.remainder else []:
        if value not in facts:
            raise NotMerged("a constant is added with them")
        if any(facts[value].time < time <= calls[-1].time for time in facts[value].memory.writes):
            raise NotMerged("another operand of their sum is overwritten before the sum ends")


def _recipe(merge: Merge) -> list[object]:
    """Lists everything that decides the merged weights. All calls of a module must agree on it."""
    found: list[object] = []
    calls = calls_of(merge.replaced)
    made = {call.outputs[0]: position for position, call in enumerate(calls)}
    for call in calls:
        plain = [item for item in call.named.values() if isinstance(item, int | float | str | list)]
        wiring = [made.get(value, value is merge.layer.inputs[0]) for value in call.inputs]
        found.append(
            (call.name, plain, repr(wiring), [constant.slots for constant in call.constants])
        )
    return found
