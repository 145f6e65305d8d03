"""Fit a merge into its *host*: the smallest module that holds all that it replaces."""

from functools import partial

from bnfold.core.ops import Sum
from bnfold.core.plan import Merge, NotMerged
from bnfold.core.reasons import Reason
from bnfold.torch.apply.merging import calls_of, check_writable
from bnfold.torch.eager.programs import CALLS_DIFFER, Action, NotExpressible, Programs, Writer, skip
from bnfold.torch.trace.calls import Activation, Call, Frame


def host_of(merge: Merge) -> Frame:
    first, *others = calls_of(merge.replaced)
    shared = set(first.frame.lineage()).intersection(*(call.frame.lineage() for call in others))
    return next(frame for frame in first.frame.lineage() if frame in shared)


def opened_modules(merge: Merge) -> set[str]:
    """The modules whose forward the merge takes apart: the host, and those inside it."""
    around = set(host_of(merge).lineage()) - {host_of(merge)}
    frames = {frame for call in calls_of(merge.replaced) for frame in call.frame.lineage()}
    return {frame.path for frame in frames - around if frame.path is not None}


def merge_actions(merge: Merge, name: str) -> dict[Call, Action]:
    """The actions that call the new layer, a child named `name`, in place of the old steps."""
    actions: dict[Call, Action] = {}
    for site in merge.sites:
        actions.update(dict.fromkeys(calls_of(site.replaced), skip))
        # The layer runs where its input was first read, since the input may be overwritten later.
        readers = (node for node in site.replaced if site.layer.inputs[0] in node.inputs)
        actions[next(readers).source[0]] = partial(_write_layer, site, name)
        last = site.replaced[-1].source[-1]
        actions[last] = partial(_write_remainder, site, actions[last])
    return actions


def _write_layer(site: Merge, name: str, writer: Writer) -> None:
    writer.add(site.layer.outputs[0], call=name, args=[writer.place(site.layer.inputs[0])])


def _write_remainder(site: Merge, before: Action, writer: Writer) -> None:
    before(writer)
    if site.remainder is None:
        return
    assert isinstance(site.remainder.op, Sum)
    total, *others = site.remainder.inputs
    for value, weight in zip(others, site.remainder.op.weights[1:], strict=True):
        args = [writer.place(total), writer.place(value)]
        total = site.remainder.outputs[0]
        writer.add(total, op="add" if weight > 0 else "sub", args=args)


class MergeFilter:
    """Tells the planner whether a module can take a merge, and remembers those that it allowed."""

    def __init__(self, programs: Programs, norm_calls: set[Call]) -> None:
        """`norm_calls` are the operators of the BatchNorms."""
        self._programs = programs
        self._trace = programs.recording.trace
        self._norm_calls = norm_calls
        self._hosts: dict[str, str] = {}
        """For each module that a merge has opened, the host that it became a part of."""

    def __call__(self, merge: Merge) -> bool:
        """Raises `NotMerged`, with the cause, where the module cannot be rewritten."""
        self._check_block_rule(merge)
        for site in merge.sites:
            check_writable(site)
        host = host_of(merge).path
        if host is None:
            raise NotMerged("they run outside any module's forward")
        frames = [host_of(site) for site in merge.sites]
        if len(set(frames)) < len(frames) or set(frames) != set(self._trace.frames[host]):
            raise NotMerged(CALLS_DIFFER)
        if any(_ingredients(site) != _ingredients(merge) for site in merge.repeats):
            raise NotMerged(CALLS_DIFFER)
        opened = opened_modules(merge)
        if any(self._hosts.get(path, host) != host for path in opened):
            raise NotMerged("their block is a part of another merge")
        try:
            self._programs.write(host, merge_actions(merge, "merged"))
        except NotExpressible as cause:
            raise NotMerged(str(cause)) from None
        self._hosts.update(dict.fromkeys(opened, host))
        return True

    def _check_block_rule(self, merge: Merge) -> None:
        way_on = "Save to .pt2 or .onnx to merge them"
        if self._norm_calls.isdisjoint(calls_of(merge.replaced)):
            raise NotMerged(f"a block is replaced only where a BatchNorm goes with it. {way_on}")
        if not merge.is_one_layer:
            raise NotMerged(f"one layer cannot do all that they do. {way_on}")
        has_branches = any(isinstance(node.op, Sum) for node in merge.replaced)
        inner = [node.outputs[0] for node in merge.replaced[:-1]]
        if any(isinstance(value, Activation) and value.is_unsteady for value in inner):
            raise NotMerged(f"other calls may use their results in another way. {way_on}")
        if not has_branches and any(value.fixed is Reason.LAST_LAYER for value in inner):
            raise NotMerged(f"they end in a last layer, which may be cut off. {way_on}")


def _ingredients(merge: Merge) -> list[object]:
    """All that decides the merged weights. The calls of a module must agree on it."""
    found: list[object] = []
    calls = calls_of(merge.replaced)
    made = {call.outputs[0]: position for position, call in enumerate(calls)}
    for call in calls:
        plain = [item for item in call.named.values() if isinstance(item, int | float | str | list)]
        wiring = [made.get(value, value is merge.layer.inputs[0]) for value in call.inputs]
        slots = [constant.slots for constant in call.constants]
        found.append((call.name, plain, repr(wiring), slots))
    return found
