"""Lift one ONNX graph: translate it to the core's neutral graph, on which folds are planned.

A fold moves a BatchNorm's scale and shift into a nearby layer's weights. So each node becomes a
`Node` whose *op*, from the rule for its operator in `table.py`, says what may pass through it. If
there is no rule, or it raises `Unliftable`, the op is `Opaque`, which blocks every fold.

Each tensor that is not constant becomes a `Value`. One that must keep its numbers, such as an
output, is *pinned* with the reason to report. Last, each run of Mul, Add, Sub and Div by constants
is joined into one node, which can then be folded like a BatchNorm.
"""

from bnfold.core.arithmetic import find_runs, is_step
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.ops import Concat, Op, Opaque, ShapeOnly, Split, Sum
from bnfold.core.precision import FLOAT32
from bnfold.core.reasons import Reason
from bnfold.onnx.lift.context import Context, Lifted, Unliftable
from bnfold.onnx.lift.norm_affine import NORM_OPERATORS, split_norm
from bnfold.onnx.lift.steps import read_steps
from bnfold.onnx.lift.table import BEFORE_OPSET_7, RULES
from bnfold.onnx.model.scope import LAYERS, OnnxNode
from bnfold.onnx.model.tensors import PRECISIONS


def lift(context: Context) -> Graph:
    """Build the core's graph. Each node's `source` is the list of ONNX nodes that it stands for."""
    scope = context.scope
    graph = Graph(context.has_exact_sizes)
    values: dict[str, Value] = {}
    # CAPTURED is the reason for a tensor that enters or leaves the body of an If, Loop or Scan.
    border = Reason.CAPTURED if scope.parent else Reason.BOUNDARY
    pins = dict.fromkeys((*scope.read_by_subgraphs, *scope.outer_names), Reason.CAPTURED)
    pins |= dict.fromkeys((*scope.inputs, *scope.outputs), border)
    pins |= dict.fromkeys(scope.quantization_annotated, Reason.QUANTIZED_FORM)

    def value(name: str) -> Value:
        if name not in values:
            dtype, shape = scope.type_of(name)
            values[name] = Value(name, shape, PRECISIONS.get(dtype, FLOAT32), pinned=pins.get(name))
            # A stored constant is a value too if it is an operand of a Concat or the like.
            if name not in scope.producers and context.is_constant(name):
                values[name].pinned = Reason.NO_RULE
        return values[name]

    covered: set[OnnxNode] = set()  # a rule may take later nodes too, as a MatMul takes its Add
    for node in scope.nodes:
        if node in covered:
            continue
        with context.reading(node):  # an error in here names the node, if it is malformed
            parts = _lift_node(context, node)
        for part in parts:
            covered.update(part.nodes)
            inputs = list(map(value, part.inputs))
            outputs = list(map(value, part.outputs))
            graph.add(Node(node.name, node.kind, part.op, inputs, outputs, source=part.nodes))

    if any(map(is_step, graph.nodes)):  # a step is one Mul, Add, Sub or Div by a constant
        around = read_steps(context)  # shows which of them belong to a norm or a GELU
        for run in find_runs(graph, around, key=lambda value: value.name, may_join=lambda *_: True):
            graph.replace(run.steps, [run.node])
        graph.refresh()
    return graph


def _lift_node(context: Context, node: OnnxNode) -> list[Lifted]:
    """The neutral nodes that stand for an ONNX node. Together they read all its activations."""
    activations = [name for name in node.inputs if name and not context.is_constant(name)]
    if node.outputs and context.is_constant(node.outputs[0]):
        # It may still read an activation's shape or type, which must then stay in the graph.
        if not activations:
            return []
        return [Lifted(ShapeOnly(), inputs=activations, outputs=[], nodes=[node])]
    try:
        parts = _apply_rule(context, node)
    except Unliftable as refusal:
        op = Opaque(refusal.reason, is_batch_norm=node.kind == "BatchNormalization")
        outputs = list(filter(None, node.outputs))
        return [Lifted(op, inputs=activations, outputs=outputs, nodes=[node])]
    # Whatever else the node reads, such as a PRelu's slope, must not change.
    for name in parts[0].inputs:
        if name in activations:
            activations.remove(name)
    if activations:
        parts.append(Lifted(Opaque(), inputs=activations, outputs=[], nodes=[node]))
    return parts


def _apply_rule(context: Context, node: OnnxNode) -> list[Lifted]:
    if context.is_kept(node):  # by the `keep` option
        raise Unliftable(Reason.KEPT)
    # In DequantizeLinear → Conv → BatchNorm → QuantizeLinear, a fold would put the Conv right
    # between the quantizers. A runtime would then take it for a quantized one and round its weight.
    if node.kind in LAYERS and node in context.between_quantizers:
        raise Unliftable(Reason.BETWEEN_QUANTIZERS)
    if context.norm_affine and node.kind in NORM_OPERATORS:  # the option to fold their γ and β
        return split_norm(context, node)
    if node.kind not in (RULES if context.opset >= 7 else BEFORE_OPSET_7):
        is_quantized = any(word in node.kind for word in ("Integer", "QLinear", "Quant"))
        raise Unliftable(Reason.QUANTIZED_FORM if is_quantized else Reason.NO_RULE)
    rule = RULES[node.kind]
    found = rule(context, node) if callable(rule) else rule
    lifted = found if isinstance(found, Lifted) else _connect(found, node)
    # An empty name is an input or output that was left out, which no rule expects.
    if not (lifted.inputs and lifted.outputs and all(lifted.inputs + lifted.outputs)):
        raise Unliftable
    return [lifted]


def _connect(op: Op, node: OnnxNode) -> Lifted:
    """Most ops turn the node's first input into its first output."""
    inputs = node.inputs if isinstance(op, Sum | Concat) else [node.inputs[0]]
    outputs = node.outputs if isinstance(op, Split) else [node.outputs[0]]
    return Lifted(op, inputs, outputs, nodes=[node])
