"""What a fold's guarantee leaves out: branches, blocks and methods that the examples did not show whole."""

import inspect
from collections.abc import Container, Sequence

from bnfold.core.graph import Value
from bnfold.core.plan import Plan
from bnfold.core.reasons import Reason
from bnfold.torch.apply.programs import is_inside
from bnfold.torch.eager.rewrite import ModuleRewrite
from bnfold.torch.files.checkpoint import listed
from bnfold.torch.model.examples import Example
from bnfold.torch.model.private import children_of
from bnfold.torch.model.tensors import join
from bnfold.torch.trace.calls import Frame, SizeBranch, slots_of
from bnfold.torch.trace.record import Recorder
from bnfold.torch.trace.scratch import required_parameters
from bnfold.torch.trace.unrecorded import names_in_forward

_GUARANTEE = "The fold holds for inputs that have the examples' number of axes and take the same Python branches."
_OTHERS = "The fold holds for the branches that the examples took: give calls that take the others."


def warnings(recorder: Recorder, kept: Container[str]) -> list[str]:
    found = []
    if places := list(recorder.trace.decisions):
        found.append(
            f"A tensor's value reached Python in {listed(places)}, where it may have decided a branch. {_OTHERS}"
        )
    if places := [
        path or "the model" for path in _reading_training_mode(recorder) if path not in kept
    ]:
        found.append(
            f"The fold saw the training-mode branches of {listed(places)}. Call model.eval(), and fold again."
        )
    return found


def wrapper_warnings(recorder: Recorder, plan: Plan) -> list[str]:
    advice = "If it wraps a network, as a YOLO holds its .model, fold that."
    if places := [
        path for path in recorder.restructured if join(path, "running_var") in recorder.trace.slots
    ]:
        return [
            f"When it is called, the model removes {listed(places)}, as one that fuses itself does. {advice}"
        ]
    if (
        plan.is_empty
        and plan.kept
        and all(kept.blocker.reason is Reason.NOT_RUN for kept in plan.kept)
    ):
        return [f"The model ran none of its own BatchNorms. {advice}"]
    return []


def notes(
    recorder: Recorder,
    plan: Plan,
    rewrite: ModuleRewrite,
    examples: Sequence[Example],
    unasked: Sequence[Example],
) -> list[str]:
    found = []
    if places := _risky_size_branches(recorder, plan, rewrite):
        found.append(f"A tensor's size decided a branch in {listed(places)}. {_OTHERS}")
    if blocks := _changed_blocks(recorder, plan, rewrite):
        found.append(
            f"Folds cross the boundary of {listed(blocks)}, so these give other values when called alone. "
            "To prevent that, name them in calls."
        )
    if methods := _methods_not_run(recorder):
        found.append(
            f"The examples did not run {listed(methods)}, which may read tensors that the fold changed. "
            "If you use them, name them in calls."
        )
    blockers = (blocked.reason for kept in plan.kept for blocked in kept.blockers.values())
    if (added := [example.method for example in unasked]) and Reason.BOUNDARY in blockers:
        found.append(
            f"What {listed(added)} returns must not change either, which may keep a BatchNorm. "
            "To fold for forward alone, pass nn.Sequential(model)."
        )
    unset = _arguments_not_given(recorder, examples)
    return [*found, f"{_GUARANTEE} No example set {listed(unset)}." if unset else _GUARANTEE]


def _risky_size_branches(recorder: Recorder, plan: Plan, rewrite: ModuleRewrite) -> list[str]:
    """The modules with a branch whose other arm could meet a tensor or a module that the fold has changed."""
    altered = {*rewrite.opened} - {*rewrite.recipe.programs}
    altered |= {
        slot.name.rpartition(".")[0]
        for node in (*plan.edited, *plan.removed)
        for slot in slots_of(node.source)
    }
    altered |= {
        path
        for path, frames in recorder.trace.frames.items()
        if not plan.changed.isdisjoint(_ends(frames))
    }

    def is_risky(branch: SizeBranch) -> bool:
        values = set(branch.values)
        for item in branch.frame.items if branch.steers_later_code else ():
            values.update(
                _ends([item]) if isinstance(item, Frame) else (*item.inputs, *item.outputs)
            )
        return not (plan.changed.isdisjoint(values) and altered.isdisjoint(branch.modules))

    return list(
        {
            branch.frame.path or "the model": None
            for branch in recorder.trace.size_branches
            if is_risky(branch)
        }
    )


def _ends(frames: Sequence[Frame]) -> list[Value]:
    """The values that enter or leave these calls of a module."""
    found = []
    for frame in frames:
        calls = set(frame.calls())
        made = {value for call in calls for value in call.outputs}
        found += [value for call in calls for value in call.inputs if value not in made]
        found += filter(None, [*(frame.inputs or ()), frame.output])
    return found


def _reading_training_mode(recorder: Recorder) -> list[str]:
    ran = (
        (path, recorder.modules[path]) for path, frames in recorder.trace.frames.items() if frames
    )
    return [
        path for path, module in ran if module.training and "training" in names_in_forward(module)
    ]


def _arguments_not_given(recorder: Recorder, examples: Sequence[Example]) -> list[str]:
    calls = [example for example in examples if example.method == "forward"]
    parameters = list(inspect.signature(type(recorder.model).forward).parameters.values())[1:]
    return [
        p.name
        for position, p in enumerate(parameters)
        if p.default is not p.empty
        and not any(position < len(c.args) or p.name in c.kwargs for c in calls)
    ]


def _changed_blocks(recorder: Recorder, plan: Plan, rewrite: ModuleRewrite) -> list[str]:
    """The outermost modules with children that no longer compute what they did."""
    found: list[str] = []
    for path, frames in recorder.trace.frames.items():
        if (
            not children_of(recorder.modules[path])
            or path in rewrite.opened
            or path in rewrite.recipe.programs
        ):
            continue
        if not plan.changed.isdisjoint(_ends(frames)) and not any(
            is_inside(path, other) for other in found
        ):
            found.append(path)
    return found


def _methods_not_run(recorder: Recorder) -> list[str]:
    """The methods that no example ran, and that seem to take data: their first argument is named as forward's."""
    data = {"x", *required_parameters(recorder.model, "forward")[:1]}
    idle = (name for name in recorder.methods if name not in recorder.methods_run)
    return [
        name for name in idle if data.intersection(required_parameters(recorder.model, name)[:1])
    ]
