"""A model made ready for lifting: functions expanded, graphs indexed, shapes and constants known."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from bnfold.core.arrays import Array
from bnfold.core.graph import Graph
from bnfold.core.plan import Plan
from bnfold.core.planner import plan_folds
from bnfold.core.reasons import Reason
from bnfold.onnx.apply.editor import ModelEditor
from bnfold.onnx.apply.merges import can_write
from bnfold.onnx.lift.context import Context
from bnfold.onnx.lift.graph import lift
from bnfold.onnx.lift.modes import in_training_mode
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.functions import Inlining
from bnfold.onnx.model.mxnet import mend_spatial_flags
from bnfold.onnx.model.names import Names
from bnfold.onnx.model.overridable import overridable_inputs
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode, Scope
from bnfold.onnx.model.shapes import infer_types
from bnfold.options import FoldOptions

_MAX_INFERENCES = 8


class Workspace:
    def __init__(self, model: Model, options: FoldOptions) -> None:
        self.model, self.options = mend_spatial_flags(model), options
        root = Scope(model.proto.graph)
        self.inlining = Inlining(model.proto, root) if model.proto.functions else None
        root = Scope(model.proto.graph) if self.inlining else root
        self._overridable = overridable_inputs(
            root, model.proto.ir_version, options.keep_initializer_inputs
        )
        self._index(root)
        self._names = Names(
            self.root
        )  # shared by all rounds, so that a removed name is never reused

    def editor(self) -> ModelEditor:
        return ModelEditor(self.model, self.root, self.constants, self._names)

    def refresh(self) -> None:
        """Index the model again. Call it after an editor has finished."""
        self._index(Scope(self.model.proto.graph))

    def _index(self, root: Scope) -> None:
        self.root, root.overridable = root, self._overridable
        self._kept = set(self._protected(root, False)) if self.options.keep else set()
        self._analyse(symbolic=False)

    def _protected(self, scope: Scope, inherited: bool) -> Iterator[OnnxNode]:
        callers = self.inlining.callers if self.inlining else {}
        for node in scope.nodes:
            kept = (
                self.options.keeps(node.name, *node.outputs[:1], *callers.get(node.name, ()))
                or inherited
            )
            if kept:
                yield node
            for body in node.bodies:
                yield from self._protected(body, kept)

    def _analyse(self, symbolic: bool) -> None:
        computed: dict[OnnxNode, Array] = {}
        for _ in range(
            _MAX_INFERENCES
        ):  # the size after one Pad can decide the amounts of the next
            infer_types(self.model, self.root, symbolic, computed)
            self.constants = Constants(self.model, self.root)
            given, computed = len(computed), self.constants.computed_pads()
            if len(computed) <= given:
                break
        self.contexts = [
            Context(
                scope,
                self.constants,
                self.model.opset,
                self._kept.__contains__,
                self.options.norm_affine,
            )
            for scope in self.root.walk()
        ]

    def nodes(self) -> Iterator[tuple[Context, OnnxNode]]:
        return ((context, node) for context in self.contexts for node in context.scope.nodes)

    def census(self) -> Counter[str]:
        """Count the operators by kind, leaving out those that only compute constants."""
        return Counter(
            node.kind
            for c, node in self.nodes()
            if node.outputs and not c.is_fixed(node.outputs[0])
        )

    def training_nodes(self) -> list[tuple[Context, OnnxNode]]:
        """The nodes in training mode, except those that a `keep` pattern protects."""
        return [
            (c, node)
            for c, node in self.nodes()
            if in_training_mode(c, node) and node not in self._kept
        ]

    def plan(self) -> dict[Scope, tuple[Graph, Plan]]:
        plans = self._plan()
        blockers = (
            b for _, plan in plans.values() for kept in plan.kept for b in kept.blockers.values()
        )
        if (
            any(c.unshaped for c in self.contexts)
            or any(plan.lacked_sizes for _, plan in plans.values())
            or any(b.reason is Reason.UNKNOWN_SHAPE for b in blockers)
        ):
            self._analyse(symbolic=True)
            plans = self._plan()
        return plans

    def _plan(self) -> dict[Scope, tuple[Graph, Plan]]:
        options = self.options.for_planner(partial(can_write, opset=self.model.opset))
        graphs = {context.scope: lift(context) for context in self.contexts}
        return {scope: (graph, plan_folds(graph, options)) for scope, graph in graphs.items()}
