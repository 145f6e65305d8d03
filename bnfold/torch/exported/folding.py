"""Fold the BatchNorms of a `torch.export` program, then verify, time or save the result.

The steps of a fold:

1. Refuse what was exported in training mode, or convert it (`modes.py`).
2. Copy the graph, and run the copy on an example to record a trace (`tracing.py`).
3. "Lift" the trace, which is to translate it to the planner's own graph. The planner then decides
   which norms fold into layers, and which linear operators merge into fewer.
4. Make those edits in the copy (`rewrite.py`).
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from bnfold.core.graph import Graph, Node, Value
from bnfold.core.ops import Opaque
from bnfold.core.planner import plan_folds
from bnfold.core.reasons import Reason
from bnfold.errors import InputError
from bnfold.options import FoldOptions, RunOptions
from bnfold.report.summary import mode_and_norm_notes, summarise
from bnfold.report.types import Count, Report, Timing, Verification
from bnfold.torch.exported import modes
from bnfold.torch.exported.editor import ProgramEditor
from bnfold.torch.exported.limits import ExportedLimits, can_merge
from bnfold.torch.exported.nodes import arguments, module_of, name_of, operators
from bnfold.torch.exported.rewrite import apply_plan
from bnfold.torch.exported.running import PROBES, as_module
from bnfold.torch.exported.tracing import trace_exported
from bnfold.torch.files import exporting
from bnfold.torch.lift import affines, layers
from bnfold.torch.lift.graph import lift
from bnfold.torch.lift.norm_affine import count_norms, split_norms
from bnfold.torch.model.examples import Example
from bnfold.torch.trace.calls import Activation
from bnfold.torch.verify.folds import Region, verify_fold, with_forced_eval_note
from bnfold.torch.verify.latency import time_models
from bnfold.torch.verify.outputs import check_export

_DECOMPOSED_NORMS = ("native_layer_norm", "native_group_norm")
_NO_DECOMPOSED_NORMS = "norm_affine cannot read decomposed norms. Fold before run_decompositions()"
_SUBGRAPHS = (
    "Subgraphs are not folded. To be rid of those for no_grad, export inside torch.no_grad()."
)


class FoldedExported:
    """A folded copy of a program, beside its source.

    Attributes:
        program: The folded copy.
        model: What the user gets. It is `program`, unless a subclass turns that into a module.
        differs: False if the program was left as it was.
        report: What was folded, and why each other BatchNorm stays.
    """

    def __init__(
        self, exported: ExportedProgram, examples: Sequence[Example], options: FoldOptions
    ) -> None:
        self._given = exported
        self._forced = 0  # how many operators were taken out of training mode
        if options.force_eval:
            exported, self._forced = modes.force_eval(exported, options)
        modes.refuse_training(exported, options)
        self._source = exported  # it differs from `_given` only if operators were forced
        self._examples = [example.cloned() for example in examples]
        self._editor = editor = ProgramEditor(exported)
        trace = trace_exported(exported, self._examples[0], editor.graph)
        if options.norm_affine and any(call.name in _DECOMPOSED_NORMS for call in trace.calls):
            raise InputError(_NO_DECOMPOSED_NORMS)

        limits = ExportedLimits(trace, options)  # it tells the lifting what may be changed
        graph = lift(limits)
        notes = mode_and_norm_notes(self._forced, count_norms(limits), options.norm_affine)
        # On request the γ and β of a LayerNorm or the like fold too. `fills` has their new values.
        fills = split_norms(graph, limits) if options.norm_affine else {}
        if _add_norms_in_subgraphs(exported, graph):
            notes += (_SUBGRAPHS,)
        self.plan = plan = plan_folds(graph, options.for_planner(can_merge))
        # The result lists the BatchNorms that could not fold, and that the `leftover` option has
        # rewritten with other operators, such as Mul and Add.
        self._respelled = apply_plan(editor, trace, plan, options.leftover, fills)
        self.program = editor.finish()
        self.model: ExportedProgram | nn.Module = self.program
        self.differs = not plan.is_empty or bool(self._respelled) or bool(self._forced)

        layer_count = sum(layers.layer_operands(call) is not None for call in trace.calls)
        counts = Count(before=len(operators(self._given)), after=len(operators(self.program)))
        report = summarise("torch", plan, layer_count, counts, self._respelled)
        self.report: Report = replace(report, notes=(*notes, *report.notes))

    def verify(self, options: RunOptions) -> Verification:
        """Compare the programs at the first unchanged tensor after each fold.

        Those tensors are computed in another way now (`plan.recomputed`), and must still hold the
        same numbers (they are not in `plan.changed`). In both programs each gets a probe, an
        `nn.Identity` whose output is compared. A `Region` names the fold to blame for a mismatch.
        """
        norms = [kept.calls[0] for kept in self._respelled]
        fold_names = self.plan.recomputed | {norm.outputs[0]: norm.name for norm in norms}
        present = set(self.program.graph.nodes)
        new_names = {}  # of the probed fx nodes, by their old names
        regions = {}
        for value, fold in fold_names.items():
            # Only an `Activation` with a `maker` is the result of an operator of the source.
            if not isinstance(value, Activation) or not value.maker or value in self.plan.changed:
                continue
            node = self._editor.current(value.fx_node)
            if node in present:
                new_names[value.fx_node.name] = node.name
                path = f"{PROBES}.{value.fx_node.name}"
                regions[path] = Region(fold, value.precision, ends_fold=True)

        # Verification makes its own copies of the models, by calling these.
        source = partial(as_module, self._source, {name: name for name in new_names})
        folded = partial(as_module, self.program, new_names)
        result = verify_fold(source, folded, regions, self._examples, options)
        if self._forced:  # also say how far leaving training mode has moved the outputs
            models = as_module(self._given), as_module(self.program)
            return with_forced_eval_note(result, *models, self._examples[0])
        return result

    def bench(self, options: RunOptions) -> list[Timing]:
        models = as_module(self._source), as_module(self.program)
        return time_models(*models, self._examples[0], options)

    def save(self, path: Path) -> None:
        if path.suffix.lower() not in exporting.WRITERS:
            problem = "an exported program is saved as .pt2 or .onnx"
            raise InputError(f"cannot write {path}: {problem}. Choose one")
        # The file is kept only if it gives the unfolded program's outputs on the example.
        original = partial(as_module, self._source, None)
        check = partial(check_export, original, self._examples[0], path)
        exporting.write(self.program, path, check)


def _add_norms_in_subgraphs(exported: ExportedProgram, graph: Graph) -> bool:
    """Add a node for each BatchNorm in a subgraph, so that the report lists it. True if any."""
    count = len(graph.nodes)
    for node in operators(exported):
        if node.graph is exported.graph or name_of(node) not in affines.NORMS:
            continue
        if name_of(node) == "instance_norm" and arguments(node)["running_var"] is None:
            continue  # only with running statistics does it count as a BatchNorm
        path, module_class = module_of(node)
        name = path or node.name
        kind = module_class or name_of(node)
        op = Opaque(Reason.CAPTURED, is_batch_norm=True)  # a BatchNorm that must stay, and why
        graph.add(Node(name, kind, op, inputs=[], outputs=[Value(name)], source=[]))
    return len(graph.nodes) > count
