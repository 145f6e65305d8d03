"""An ONNX model made ready to fold: its functions expanded, its shapes and constants known.

To *fold* is to absorb BatchNorms into the weights of neighbouring layers. Each pass in `rounds.py`
reads the model through a `Workspace`, and changes it inside `with work.editing() as editor`. The
workspace then indexes the model again.

Each graph, the main one or the body of an If, Loop or Scan, has a `Scope`, which indexes its
names, and a `Context`, which adds its constants. An `OnnxNode` wraps a `NodeProto`. To *lift* a
graph is to translate it into the framework-neutral `Graph`. A `Plan` lists the changes to make.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from bnfold.core.graph import Graph
from bnfold.core.plan import Plan
from bnfold.core.planner import plan_folds
from bnfold.onnx.apply.editor import ModelEditor
from bnfold.onnx.apply.merges import can_write
from bnfold.onnx.lift.context import Context
from bnfold.onnx.lift.graph import lift
from bnfold.onnx.lift.modes import in_training_mode
from bnfold.onnx.model.functions import Inlining
from bnfold.onnx.model.overridable import overridable_inputs
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Names, OnnxNode, Scope
from bnfold.onnx.model.shapes import infer_types
from bnfold.options import FoldOptions


class Workspace:
    """The model being edited. `root`, `constants` and `contexts` describe it as it is now."""

    def __init__(self, model: Model, options: FoldOptions) -> None:
        self.model = model
        self.options = options
        root = Scope(model.proto.graph)
        self.inlining = None
        if model.proto.functions:  # replace each call of a local function by the function's nodes
            self.inlining = Inlining(model.proto, root)
            root = Scope(model.proto.graph)
        self.names = Names(root)  # for all edits, so that a removed name is never reused
        # The initializers that callers may replace. Decide that once, before edits change any.
        self._overridable = overridable_inputs(
            root, model.proto.ir_version, options.keep_initializer_inputs
        )
        self._index(root)

    @contextmanager
    def editing(self) -> Iterator[ModelEditor]:
        """Collect edits, which reach the model when the block ends."""
        editor = ModelEditor(self.model, self.root, self.constants, self.names)
        yield editor
        editor.finish()
        self.refresh()

    def refresh(self) -> None:
        """Index the model again, after a change to its protobuf or to `options`."""
        self._index(Scope(self.model.proto.graph))

    def finished(self) -> Model:
        """The model, with the function calls that no edit touched put back. Edit it no more."""
        if self.inlining:
            self.inlining.restore()
        return self.model

    def nodes(self) -> Iterator[tuple[Context, OnnxNode]]:
        """The nodes of every graph, each with its graph's context."""
        return ((context, node) for context in self.contexts for node in context.scope.nodes)

    def count_operators(self) -> Counter[str]:
        """Count the operators by kind, leaving out those that only compute constants."""
        return Counter(
            node.kind
            for context, node in self.nodes()
            if node.outputs and not context.is_constant_or_quantized(node.outputs[0])
        )

    def training_nodes(self) -> list[tuple[Context, OnnxNode]]:
        """The nodes in training mode, except those that a `keep` pattern protects."""
        return [
            (context, node)
            for context, node in self.nodes()
            if in_training_mode(context, node) and not context.is_kept(node)
        ]

    def plan(self) -> dict[Scope, tuple[Graph, Plan]]:
        """Lift each graph, and plan its folds and merges. The model does not change."""
        # The planner is told which merges can be written in this opset.
        options = self.options.for_planner(partial(can_write, opset=self.model.opset))
        graphs = {context.scope: lift(context) for context in self.contexts}
        return {scope: (graph, plan_folds(graph, options)) for scope, graph in graphs.items()}

    def _index(self, root: Scope) -> None:
        self.root = root
        root.overridable = self._overridable
        self.constants = infer_types(self.model, root)
        kept = set(self._kept_nodes(root, is_in_kept_node=False)) if self.options.keep else set()
        self.contexts = [
            Context(
                scope=scope,
                constants=self.constants,
                opset=self.model.opset,
                is_kept=kept.__contains__,
                norm_affine=self.options.norm_affine,
            )
            for scope in root.walk()
        ]

    def _kept_nodes(self, scope: Scope, is_in_kept_node: bool) -> Iterator[OnnxNode]:
        """The nodes that the `keep` option protects from every change.

        A pattern may match a node's name, its first output, or a function call or node around it.
        """
        callers = self.inlining.callers if self.inlining else {}
        for node in scope.nodes:
            names = (node.name, *node.outputs[:1], *callers.get(node.name, ()))
            is_kept = self.options.keeps(*names) or is_in_kept_node
            if is_kept:
                yield node
            for body in node.bodies:
                yield from self._kept_nodes(body, is_kept)
