"""The part of a survey that modules and exported programs share."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from torch import nn

from bnfold.core.graph import Node
from bnfold.core.ops import Role
from bnfold.core.plan import Fold, Kept, Plan
from bnfold.inspection.describing import WRITTEN_OUT, find_norms
from bnfold.inspection.inspected import Inspected
from bnfold.inspection.norms import Norm, Stored, batch_axes
from bnfold.inspection.ranges import weight_ranges
from bnfold.report.types import Finding, Report
from bnfold.torch.inspect.records import read_operator
from bnfold.torch.lift.graph import Limits
from bnfold.torch.lift.steps import read_steps
from bnfold.torch.trace.calls import Trace, rank, slots_of


def traced_norms(trace: Trace, limits: Limits, means: dict[str, Stored]) -> list[tuple[Norm, str]]:
    """Each norm that ran, once, with the path of its module. A module that is just one norm gives it its name."""
    steps, paths = read_steps(trace), dict[str, str]()
    for step in (step for step in steps.all if step.source):
        step.name = limits.identify([step.source], is_norm="_norm" in step.source.name).name
        paths[step.name] = step.source.frame.path or ""
    found = {norm.name: norm for norm in find_norms(steps, partial(read_operator, trace, means))}
    in_module = Counter(paths[name] for name in found)
    parents = {path.rpartition(".")[0] for path in paths.values()} | {""}
    pairs = [(norm, paths[name]) for name, norm in found.items()]
    for norm, path in pairs:
        if in_module[path] == 1 and path not in parents:
            norm.name, norm.aliases = path, [norm.name, *norm.aliases]
    return pairs


def mark_training(norms: Sequence[Norm], findings: Sequence[Finding]) -> None:
    in_training = {finding.layer for finding in findings if finding.code == "training-mode"}
    for norm in norms:
        if norm.name in in_training and norm.stored is not None:
            norm.is_training, norm.frozen = True, False


def add_plan(survey: Inspected, report: Report, plan: Plan) -> None:
    """Adds the plan, and the BatchNorms that only the planner found: written-out arithmetic, and subgraphs."""
    survey.report, survey.ranges = report, weight_ranges(plan)
    listed = {name: norm for norm in survey.norms for name in (norm.name, *norm.aliases)}
    entries: list[Fold | Kept] = [*plan.folds, *plan.kept]
    for node in (entry.calls[0] for entry in entries if entry.role is Role.BATCH_NORM):
        if node.name not in listed:
            listed[node.name] = _known_from_plan(node)
            survey.norms = [*survey.norms, listed[node.name]]
        if listed[node.name].is_arithmetic and node.source:
            listed[node.name].axes = _axes(node)


def _known_from_plan(node: Node) -> Norm:
    tensors = {slot.tensor for slot in slots_of(node.source)}
    norm = Norm(
        node.name, "BatchNorm", WRITTEN_OUT if node.source else node.kind, None, frozen=True
    )
    norm.is_arithmetic = bool(node.source)
    norm.trainable = sum(tensor.numel() for tensor in tensors if isinstance(tensor, nn.Parameter))
    norm.stored_numbers = sum(tensor.numel() for tensor in tensors) - norm.trainable
    return norm


def _axes(node: Node) -> tuple[int, ...] | None:
    if "_norm" in node.source[0].name:
        return batch_axes(rank(node.inputs[0].shape))
    shapes = (constant.shape for call in node.source for constant in call.constants)
    varying = (axis for shape in shapes for axis, size in enumerate(shape, -len(shape)) if size > 1)
    return batch_axes(rank(node.inputs[0].shape), next(varying, 1))
