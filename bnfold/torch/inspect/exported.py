"""Inspect an exported program's norms."""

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
    examples = (node.meta["val"] for node in user_inputs(exported))
    size = next(
        (each.shape[0] for each in examples if isinstance(each, Tensor) and each.dim()), None
    )
    return size if isinstance(size, int) else None


def survey_exported(
    exported: ExportedProgram,
    options: FoldOptions,
    example: Example,
    data: Iterator[Example] | None,
) -> Inspected:
    if options.force_eval:
        exported, _ = modes.force_eval(exported, options)
    trace, means = trace_exported(exported, example), dict[str, Stored]()
    for name, slot in trace.slots.items():
        if slot.is_volatile:  # tracing a norm in training mode has just updated its statistics
            slot.tensor = exported.state_dict.get(name, slot.tensor)
    norms = [
        norm
        for norm, _ in traced_norms(trace, ExportedLimits(exported, trace, FoldOptions()), means)
    ]
    findings = modes.training_findings(exported, options)
    mark_training(norms, findings)
    nodes = [
        node for node in operators(exported.graph_module) if options.keep and is_kept(node, options)
    ]
    protected = frozenset(name for node in nodes for name in (node.name, module_of(node)[0]))
    result = Inspected(norms, "torch", None, (), findings, protected)
    refused = [
        *(finding.layer for finding in findings),
        *(norm.name for norm in norms if is_refused(norm)),
    ]
    folded = FoldedExported(exported, [example], also_keeping(options, refused))
    add_plan(result, folded.report, folded.plan)
    if data is not None:
        measure(
            as_module(exported), data, {name: stored.measured for name, stored in means.items()}
        )
        result.measured = True
    return result
