"""Lift one ONNX graph to the neutral graph."""

from bnfold.core.arithmetic import find_runs, is_step
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.ops import Opaque, ShapeOnly
from bnfold.core.precision import FLOAT32
from bnfold.core.reasons import Reason
from bnfold.onnx.lift.context import Context, Lifted, Unliftable
from bnfold.onnx.lift.norm_affine import NORM_OPERATORS, split_norm
from bnfold.onnx.lift.steps import read_steps
from bnfold.onnx.lift.table import LEGACY_RULES, RULES
from bnfold.onnx.model.scope import LAYERS, OnnxNode
from bnfold.onnx.model.tensors import PRECISIONS


def lift(context: Context) -> Graph:
    """Build the core's graph. Each node's `source` is the list of ONNX nodes that it stands for."""
    scope = context.scope
    graph = Graph(context.has_exact_sizes)
    values: dict[str, Value] = {}
    pins = _pins(context)

    def value(name: str) -> Value:
        if name not in values:
            dtype, shape = scope.type_of(name)
            values[name] = Value(name, shape, PRECISIONS.get(dtype, FLOAT32), pins.get(name))
            if name not in scope.producers and context.is_constant(name):
                values[name].pinned = Reason.NO_RULE
        return values[name]

    def add(lifted: Lifted) -> None:
        first = lifted.nodes[0]
        inputs = [value(name) for name in lifted.inputs]
        outputs = [value(name) for name in lifted.outputs]
        graph.add(Node(first.name, first.kind, lifted.op, inputs, outputs, lifted.nodes))

    covered: set[OnnxNode] = set()
    for node in scope.nodes:
        if node in covered:
            continue
        if node.outputs and context.is_constant(node.outputs[0]):
            # It may still read an activation's shape or type, which must then stay in the graph.
            watched = _activations(context, node)
            if watched:
                add(Lifted(ShapeOnly(), watched, [], [node]))
            continue
        with context.reading(node):
            parts = _lift_node(context, node)
        covered.update(parts[0].nodes[1:])
        for part in parts:
            add(part)
        # Whatever else the node reads, such as a PRelu's slope, must not change either.
        others = _activations(context, node)
        for name in parts[0].inputs:
            if name in others:
                others.remove(name)
        if others:
            add(Lifted(Opaque(), others, [], [node]))
    if context.unshaped or any(map(is_step, graph.nodes)):
        _join_arithmetic(context, graph)
    return graph


def _activations(context: Context, node: OnnxNode) -> list[str]:
    return [name for name in node.inputs if name and not context.is_constant(name)]


def _join_arithmetic(context: Context, graph: Graph) -> None:
    around = read_steps(context)
    runs = find_runs(graph, around, key=lambda value: value.name, may_join=lambda *_: True)
    for run in runs:
        graph.replace(run.steps, [run.node])
    graph.refresh()
    # A norm's γ and β would stay anyway, so their shapes are not worth a slow search.
    if not context.norm_affine:
        context.unshaped -= around.normalised.keys()


def _pins(context: Context) -> dict[str, Reason]:
    scope = context.scope
    border = Reason.CAPTURED if scope.parent else Reason.BOUNDARY
    return {
        **dict.fromkeys((*scope.captured, *scope.free), Reason.CAPTURED),
        **dict.fromkeys((*scope.inputs, *scope.outputs), border),
        **dict.fromkeys(scope.annotated, Reason.QUANTIZED_FORM),
    }


def _lift_node(context: Context, node: OnnxNode) -> list[Lifted]:
    rule = (RULES if context.opset >= 7 else LEGACY_RULES).get(node.kind)
    try:
        if context.is_kept(node):
            raise Unliftable(Reason.KEPT)
        if node.kind in LAYERS and node in context.between_quantizers:
            raise Unliftable(Reason.BETWEEN_QUANTIZERS)
        if context.norm_affine and node.kind in NORM_OPERATORS:
            return split_norm(context, node)
        if rule is None:
            is_quantized = any(word in node.kind for word in ("Integer", "QLinear", "Quant"))
            raise Unliftable(Reason.QUANTIZED_FORM if is_quantized else Reason.NO_RULE)
        lifted = rule(context, node)
        if not (lifted.inputs and lifted.outputs and all(lifted.inputs) and all(lifted.outputs)):
            raise Unliftable
        return [lifted]
    except Unliftable as refusal:
        op = Opaque(refusal.reason, is_batch_norm=node.kind == "BatchNormalization")
        return [
            Lifted(op, list(filter(None, node.inputs)), list(filter(None, node.outputs)), [node])
        ]
