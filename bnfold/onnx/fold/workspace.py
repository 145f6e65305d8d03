"""A model made ready to fold: functions expanded, graphs indexed, shapes and constants known."""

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
    """The model being edited. `root`, `constants` and `contexts` describe it as last indexed."""

    def __init__(self, model: Model, options: FoldOptions) -> None:
        self.model = mend_spatial_flags(model)
        self.options = options
        root = Scope(model.proto.graph)
        self.inlining = None
        if model.proto.functions:
            self.inlining = Inlining(model.proto, root)
            root = Scope(model.proto.graph)
        self._overridable = overridable_inputs(
            root, model.proto.ir_version, options.keep_initializer_inputs
        )
        self._index(root)
        self._names = Names(root)  # shared by all rounds, so that a removed name is never reused

    def editor(self) -> ModelEditor:
        """A new editor. After its `finish`, call `refresh` before any further edit."""
        return ModelEditor(self.model, self.root, self.constants, self._names)

    def refresh(self) -> None:
        """Index the model again."""
        self._index(Scope(self.model.proto.graph))

    def nodes(self) -> Iterator[tuple[Context, OnnxNode]]:
        """The nodes of every graph, each with its graph's context."""
        return ((context, node) for context in self.contexts for node in context.scope.nodes)

    def count_operators(self) -> Counter[str]:
        """Count the operators by kind, leaving out those that only compute constants."""
        return Counter(
            node.kind
            for context, node in self.nodes()
            if node.outputs and not context.is_fixed(node.outputs[0])
        )

    def training_nodes(self) -> list[tuple[Context, OnnxNode]]:
        """The nodes in training mode, except those that a `keep` pattern protects."""
        return [
            (context, node)
            for context, node in self.nodes()
            if in_training_mode(context, node) and node not in self._kept
        ]

    def plan(self) -> dict[Scope, tuple[Graph, Plan]]:
        """Lift and plan each graph. The slow symbolic shape pass runs only if sizes are missed."""
        plans = self._plan()
        lift_lacked_sizes = any(context.unshaped for context in self.contexts)
        if lift_lacked_sizes or any(_lacked_sizes(plan) for _, plan in plans.values()):
            self._infer(symbolic=True)
            plans = self._plan()
        return plans

    def _plan(self) -> dict[Scope, tuple[Graph, Plan]]:
        options = self.options.for_planner(partial(can_write, opset=self.model.opset))
        graphs = {context.scope: lift(context) for context in self.contexts}
        return {scope: (graph, plan_folds(graph, options)) for scope, graph in graphs.items()}

    def _index(self, root: Scope) -> None:
        self.root = root
        root.overridable = self._overridable
        self._kept = set(self._protected(root, False)) if self.options.keep else set()
        self._infer(symbolic=False)

    def _protected(self, scope: Scope, is_in_kept_node: bool) -> Iterator[OnnxNode]:
        """The nodes that `keep` matches, by name, first output or enclosing call or node."""
        callers = self.inlining.callers if self.inlining else {}
        for node in scope.nodes:
            names = (node.name, *node.outputs[:1], *callers.get(node.name, ()))
            is_kept = self.options.keeps(*names) or is_in_kept_node
            if is_kept:
                yield node
            for body in node.bodies:
                yield from self._protected(body, is_kept)

    def _infer(self, symbolic: bool) -> None:
        """Find shapes and constants, in turns: the size after one Pad can decide the next Pad."""
        pads: dict[OnnxNode, Array] = {}
        for _ in range(_MAX_INFERENCES):
            infer_types(self.model, self.root, symbolic, pads)
            self.constants = Constants(self.model, self.root)
            known_before = len(pads)
            pads = self.constants.computed_pads()
            if len(pads) <= known_before:
                break
        is_kept = self._kept.__contains__
        self.contexts = [
            Context(scope, self.constants, self.model.opset, is_kept, self.options.norm_affine)
            for scope in self.root.walk()
        ]


def _lacked_sizes(plan: Plan) -> bool:
    reasons = (blocked.reason for kept in plan.kept for blocked in kept.blockers.values())
    return plan.lacked_sizes or Reason.UNKNOWN_SHAPE in reasons
