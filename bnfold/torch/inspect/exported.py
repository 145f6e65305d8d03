"""Inspect an exported program: list its norms, and plan what a fold would do with them."""

from collections.abc import Iterator

from torch import Tensor
from torch.export import ExportedProgram

from bnfold.inspection.inspected import Inspected, also_keeping, is_refused
from bnfold.inspection.norms import Stored
from bnfold.options import FoldOptions
from bnfold.torch.exported import modes
from bnfold.torch.exported.folding import FoldedExported
from bnfold.torch.exported.limits import ExportedLimits
from bnfold.torch.exported.nodes import is_kept, module_of, operators
from bnfold.torch.exported.running import as_module
from bnfold.torch.exported.tracing import trace_exported
from bnfold.torch.files.given_inputs import user_inputs
from bnfold.torch.inspect.data import measure
from bnfold.torch.inspect.traced import add_plan, mark_training, traced_norms
from bnfold.torch.model.examples import Example


def fixed_batch_size(exported: ExportedProgram) -> int | None:
    """The only batch size that the program takes, or None if that size is dynamic."""
    for node in user_inputs(exported):
        example = node.meta["val"]
        if isinstance(example, Tensor) and example.dim():
            return example.shape[0] if isinstance(example.shape[0], int) else None
    return None


def inspect_exported(
    exported: ExportedProgram,
    options: FoldOptions,
    example: Example,
    data: Iterator[Example] | None,
) -> Inspected:
    if options.force_eval:
        exported, _ = modes.force_eval(exported, options)
    trace = trace_exported(exported, example)
    for name, slot in trace.slots.items():
        if slot.is_volatile:  # tracing a norm in training mode has just updated its statistics
            slot.tensor = exported.state_dict.get(name, slot.tensor)
    statistics: dict[str, Stored] = {}
    limits = ExportedLimits(exported, trace, FoldOptions())
    norms = [norm for norm, _ in traced_norms(trace, limits, statistics)]
    findings = modes.training_findings(exported, options)
    mark_training(norms, findings)

    kept = set()
    for node in operators(exported.graph_module):
        if options.keep and is_kept(node, options):
            kept |= {node.name, module_of(node)[0]}
    result = Inspected(norms, "torch", mode_findings=findings, protected=frozenset(kept))

    refused = [finding.layer for finding in findings]
    refused += [norm.name for norm in norms if is_refused(norm)]
    folded = FoldedExported(exported, [example], also_keeping(options, refused))
    add_plan(result, folded.report, folded.plan)
    if data is not None:
        moments = {name: stored.measured for name, stored in statistics.items()}
        measure(as_module(exported), data, moments)
        result.measured = True
    return result
