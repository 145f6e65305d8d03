"""List the norms in a trace, and add a fold's plan. Modules and exported programs share this."""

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


def traced_norms(
    trace: Trace, limits: Limits, statistics: dict[str, Stored]
) -> list[tuple[Norm, str]]:
    """Each norm that ran, once, with its module's path. `read_operator` fills `statistics`."""
    steps = read_steps(trace)
    paths = {}
    for step in steps.all:
        if step.source:
            step.name = limits.identify([step.source], is_norm="_norm" in step.source.name).name
            paths[step.name] = step.source.frame.path or ""
    read = partial(read_operator, trace, statistics)
    found = {norm.name: norm for norm in find_norms(steps, read)}
    pairs = [(norm, paths[name]) for name, norm in found.items()]

    # The only norm of a module without submodules takes that module's name.
    norms_in_module = Counter(path for _, path in pairs)
    parents = {path.rpartition(".")[0] for path in paths.values()} | {""}
    for norm, path in pairs:
        if norms_in_module[path] == 1 and path not in parents:
            norm.aliases = [norm.name, *norm.aliases]
            norm.name = path
    return pairs


def mark_training(norms: Sequence[Norm], findings: Sequence[Finding]) -> None:
    """Mark the norms with running statistics that a finding says are in training mode."""
    in_training = {finding.layer for finding in findings if finding.code == "training-mode"}
    for norm in norms:
        if norm.name in in_training and norm.stored is not None:
            norm.is_training = True
            norm.frozen = False


def add_plan(result: Inspected, report: Report, plan: Plan) -> None:
    """Add the plan, and the BatchNorms that only it knows: in plain arithmetic, or in subgraphs."""
    result.report = report
    result.ranges = weight_ranges(plan)
    listed = {name: norm for norm in result.norms for name in (norm.name, *norm.aliases)}
    entries: list[Fold | Kept] = [*plan.folds, *plan.kept]
    for entry in entries:
        if entry.role is not Role.BATCH_NORM:
            continue
        node = entry.calls[0]
        if node.name not in listed:
            listed[node.name] = _norm_from_plan(node)
            result.norms = [*result.norms, listed[node.name]]
        if listed[node.name].is_arithmetic and node.source:
            listed[node.name].axes = batch_axes(rank(node.inputs[0].shape), _channel_axis(node))


def _norm_from_plan(node: Node) -> Norm:
    spelling = WRITTEN_OUT if node.source else node.kind
    norm = Norm(node.name, "BatchNorm", spelling, None, frozen=True)
    norm.is_arithmetic = bool(node.source)
    tensors = {slot.tensor for slot in slots_of(node.source)}
    norm.trainable = sum(tensor.numel() for tensor in tensors if isinstance(tensor, nn.Parameter))
    norm.stored_numbers = sum(tensor.numel() for tensor in tensors) - norm.trainable
    return norm


def _channel_axis(node: Node) -> int:
    """Axis 1 for a norm operator. In plain arithmetic, the axis along which the constants vary."""
    if "_norm" in node.source[0].name:
        return 1
    shapes = (constant.shape for call in node.source for constant in call.constants)
    varying = (axis for shape in shapes for axis, size in enumerate(shape, -len(shape)) if size > 1)
    return next(varying, 1)
