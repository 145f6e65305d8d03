"""Do `bnfold inspect` for an ONNX model: list its norms, and learn what a fold would do with them.

It makes a trial fold of a copy, which moves BatchNorms into the weights of neighbouring layers. A
fold works on a `Workspace`, the model with its shapes and constants, and goes in rounds: each plans
some edits and then applies them. The edits destroy the norms and the old weights, so both are noted
in between. A `WeightRange` tells how far a layer's channels differ in size, before and after.

A `Scope` is the main graph or a subgraph, and each has a context, with its shapes and constants,
and a `Plan`. A `Norm` describes one layer. A *run* is the nodes of one BatchNorm: a single
BatchNormalization, or the Mul and Add to which an exporter has reduced it.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from bnfold.core.graph import Graph
from bnfold.core.ops import Role
from bnfold.core.plan import Fold, Kept, Plan
from bnfold.inspection.inspected import Inspected, trial_options
from bnfold.inspection.norms import Norm
from bnfold.inspection.ranges import weight_ranges
from bnfold.inspection.recognition import find_norms
from bnfold.onnx.files.reading import Source
from bnfold.onnx.fold.force_eval import in_eval_form
from bnfold.onnx.fold.rounds import fold_all
from bnfold.onnx.fold.simplify import simplified
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.inspect.operators import read_arithmetic, read_operator, scales_by_nan
from bnfold.onnx.lift.modes import training_finding
from bnfold.onnx.lift.steps import read_steps
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Names, OnnxNode, Scope
from bnfold.options import FoldOptions, GivenCalls, RunOptions
from bnfold.report.summary import summarise
from bnfold.report.types import Count
from bnfold.report.weights import WeightRange


class _RecordingWorkspace(Workspace):
    """A workspace that records norms and weight ranges after each plan, before it is applied."""

    def __init__(self, model: Model, options: FoldOptions) -> None:
        super().__init__(model, options)
        self._places = {node.name: place for place, (_, node) in enumerate(self.nodes())}
        self._norms: list[Norm] | None = None
        self._arithmetic: dict[str, Norm] = {}  # the BatchNorms in Mul and Add, by first node
        self.ranges: dict[str, WeightRange] = {}

    def plan(self) -> dict[Scope, tuple[Graph, Plan]]:
        plans = super().plan()
        if self._norms is None:  # not sooner, since planning may work out more shapes
            self._norms = self.find_norms()
        for context in self.contexts:
            _, plan = plans[context.scope]
            for run in _batch_norms(plan):
                if run[0].kind != "BatchNormalization" and run[0].name not in self._arithmetic:
                    self._arithmetic[run[0].name] = read_arithmetic(context, run)
            for new in weight_ranges(plan):
                first = self.ranges.get(new.layer, new)  # an earlier round may have changed it
                self.ranges[new.layer] = replace(new, before=first.before)
        return plans

    def find_norms(self) -> list[Norm]:
        from_pytorch = self.model.proto.producer_name == "pytorch"
        norms = []
        for context in self.contexts:
            norms += find_norms(read_steps(context), partial(read_operator, context, from_pytorch))
        # A fold does not recognise a Mul by NaN as a BatchNorm. List it, so that it is reported.
        claimed = {name for norm in norms for name in norm.aliases}  # the γ and β of other norms
        for context, node in self.nodes():
            if node.name not in claimed and scales_by_nan(context, node):
                norms.append(read_arithmetic(context, [node]))
        return norms

    def all_norms(self, plan: Plan) -> list[Norm]:
        """All norms in running order, including the BatchNorms that are written as Mul and Add."""
        names = dict.fromkeys(run[0].name for run in _batch_norms(plan))
        arithmetic = [self._arithmetic[name] for name in names if name in self._arithmetic]
        norms = [*(self._norms or ()), *arithmetic]
        return sorted(norms, key=lambda norm: self._places.get(norm.name, len(self._places)))


def inspect(given: Any, options: FoldOptions, running: RunOptions, _calls: GivenCalls) -> Inspected:
    """Inspect a path or a `ModelProto`, and compare its statistics with `running.inputs`."""
    source = Source(given)
    model = in_eval_form(source, options) if options.force_eval else source.open()
    if options.simplify:
        model = simplified(model, options.keep_initializer_inputs)
    work = _RecordingWorkspace(_named(model), options)
    # The nodes that the user named in --keep get no finding.
    protected = {node.name for context, node in work.nodes() if context.is_kept(node)}
    findings = [training_finding(node) for _, node in work.training_nodes()]
    # `fold` refuses a whole model for one bad norm, such as one with NaN statistics. The trial
    # leaves those norms alone (`spared`), so that the others still get an answer.
    work.options = trial_options(options, work.find_norms())
    if work.options.spared:
        work.refresh()
    outcome = fold_all(work)
    uncounted = Count(before=0, after=0)  # no count of layers or operators is read here
    report = summarise("onnx", outcome.plan, 0, uncounted, rewritten=outcome.rewritten)
    result = Inspected(
        framework="onnx",
        norms=work.all_norms(outcome.plan),
        mode_findings=findings,
        protected=protected,
        report=report,
        ranges=list(work.ranges.values()),
    )
    if running.inputs is not None:
        from bnfold.onnx.inspect.data import measure  # ONNX Runtime is slow to import

        running.progress("Measuring")
        unfolded = Workspace(_named(source.open()), FoldOptions())
        measure(unfolded, result.norms, running)
        result.was_measured = True
    return result


def _named(model: Model) -> Model:
    """Give every node a unique name. An unnamed one goes by its output, which a fold may rename."""
    root = Scope(model.proto.graph)
    names = Names(root)
    taken = set()
    for node in (node for scope in root.walk() for node in scope.nodes):
        node.proto.name = names.fresh(node.name) if node.name in taken else node.name
        taken.add(node.name)
    return model


def _batch_norms(plan: Plan) -> list[list[OnnxNode]]:
    """The ONNX nodes (`source`) of each BatchNorm that the plan folds or keeps."""
    entries: list[Fold | Kept] = [*plan.folds, *plan.kept]
    return [entry.calls[0].source for entry in entries if entry.role is Role.BATCH_NORM]
