"""Fit a merge of parallel branches into its *host*: the smallest module that holds them all.

    before:  self.act(self.dense(x) + self.point(x) + other)
    after:   self.act(self.merged(x) + other)

The planner's `Merge` has the nodes that are `replaced`, one new `layer`, and a `final_sum` if the
sum has other operands. Each node's `source` lists its recorded operators (`Call`s), and a `Frame`
is one call of a module. `merge.at_each_call` has an entry for each time that a host ran. The host
gets a generated forward, made of `Step`s. Each calls a submodule or an aten operator.
"""

from bnfold.core.ops import Sum
from bnfold.core.plan import Merge, NotMerged
from bnfold.core.reasons import Reason
from bnfold.torch.apply.new_layers import calls_of, check_merge
from bnfold.torch.eager.new_forward import (
    CALLS_DIFFER,
    ForwardWriter,
    NotExpressible,
    Replacements,
    Step,
)
from bnfold.torch.model.tensors import join
from bnfold.torch.trace.calls import Activation, Call, Frame


def host_of(merge: Merge) -> Frame:
    """The innermost module call that ran all of the replaced operators."""
    first, *others = calls_of(merge.replaced)
    shared = set(first.frame.lineage()).intersection(*(call.frame.lineage() for call in others))
    return next(frame for frame in first.frame.lineage() if frame in shared)


def opened_modules(merge: Merge) -> set[str]:
    """The modules whose forward the merge takes apart: the host, and those inside it."""
    _, *around = host_of(merge).lineage()  # a frame, and then those around it
    frames = {frame for call in calls_of(merge.replaced) for frame in call.frame.lineage()}
    return {frame.path for frame in frames.difference(around) if frame.path is not None}


def merge_replacements(merge: Merge, path: str) -> Replacements:
    """The steps that call the new layer, at `path`, in place of the old operators."""
    steps: Replacements = {}
    for each in merge.at_each_call:
        calls = calls_of(each.replaced)
        steps |= {call: [] for call in calls}
        # The layer runs where its input was first read, since the input may be overwritten later.
        layer_input = each.layer.inputs[0]
        reader = next(node for node in each.replaced if layer_input in node.inputs)
        layer_step = Step(result=each.layer.outputs[0], args=[layer_input], module=path)
        steps[reader.source[0]].append(layer_step)
        if each.final_sum is not None:
            assert isinstance(each.final_sum.op, Sum)
            total, *others = each.final_sum.inputs  # the first is the new layer's output
            result = each.final_sum.outputs[0]
            for other, sign in zip(others, each.final_sum.op.weights[1:], strict=True):
                operator = "add" if sign > 0 else "sub"
                steps[calls[-1]].append(Step(result=result, args=[total, other], op=operator))
                total = result
    return steps


class MergeFilter:
    """Tells the planner whether a module can take a merge, and remembers those that it allowed."""

    def __init__(self, writer: ForwardWriter, norm_calls: set[Call]) -> None:
        """`norm_calls` are the operators of the BatchNorms."""
        self._writer = writer
        self._norm_calls = norm_calls
        self._hosts: dict[str, str] = {}
        """For each module that a merge has opened, the host that it became a part of."""

    def __call__(self, merge: Merge) -> bool:
        """Raises `NotMerged`, with the cause, where the module cannot be rewritten."""
        for each in merge.at_each_call:
            self._check_block_rule(each)
            other_operands = each.final_sum.inputs[1:] if each.final_sum else []
            check_merge(each, read_last=other_operands)
        host = host_of(merge).path
        if host is None:
            raise NotMerged("they run outside any module's forward")
        frames = self._writer.recording.trace.frames[host]
        is_in_every_call = set(map(host_of, merge.at_each_call)) == set(frames)
        signature = _weight_signature(merge)
        are_alike = all(_weight_signature(each) == signature for each in merge.at_other_calls)
        if not is_in_every_call or len(merge.at_each_call) > len(frames) or not are_alike:
            raise NotMerged(CALLS_DIFFER)
        opened = opened_modules(merge)
        if any(self._hosts.get(path, host) != host for path in opened):
            raise NotMerged("their block is a part of another merge")
        try:  # a trial: only whether that forward can be written matters here
            self._writer.write(host, merge_replacements(merge, join(host, "merged")))
        except NotExpressible as cause:
            raise NotMerged(str(cause)) from None
        self._hosts.update(dict.fromkeys(opened, host))
        return True

    def _check_block_rule(self, merge: Merge) -> None:
        """Refuse what only a whole graph may do, since a module's parts can be used alone."""
        advice = "Save to .pt2 or .onnx to merge them"
        if self._norm_calls.isdisjoint(calls_of(merge.replaced)):
            raise NotMerged(f"a block is replaced only where a BatchNorm goes with it. {advice}")
        if not merge.is_one_layer:
            raise NotMerged(f"one layer cannot do all that they do. {advice}")
        has_branches = any(isinstance(node.op, Sum) for node in merge.replaced)
        inner = [node.outputs[0] for node in merge.replaced[:-1]]
        if any(isinstance(value, Activation) and value.varies_with_path for value in inner):
            raise NotMerged(f"other calls may use their results in another way. {advice}")
        # Layers in series would merge into the head, which users may cut off.
        if not has_branches and any(value.pinned_for_folds is Reason.LAST_LAYER for value in inner):
            raise NotMerged(f"they end in a last layer, which may be cut off. {advice}")


def _weight_signature(merge: Merge) -> list[object]:
    """All that decides the merged weights. The calls of a module must agree on it."""
    found: list[object] = []
    calls = calls_of(merge.replaced)
    made = {call.outputs[0]: position for position, call in enumerate(calls)}
    for call in calls:
        plain = [item for item in call.named.values() if isinstance(item, int | float | str | list)]
        # An input is known by the position of the call that made it. One from outside the merge is
        # True if it is the new layer's input, and False otherwise.
        wiring = [made.get(value, value is merge.layer.inputs[0]) for value in call.inputs]
        slots = [constant.slots for constant in call.constants]
        found.append((call.name, plain, repr(wiring), slots))  # repr, since True == 1
    return found
