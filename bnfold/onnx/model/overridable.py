"""Initializers that are also inputs of the model, so that a caller may feed other values.

Folding a BatchNorm computes new weights from the stored values, so it would be wrong if a caller
fed others. But some exporters list every weight as an input, and then nothing would fold.
`overridable_inputs` tells a person's choice from an exporter's habit. In the exporter's case the
fold goes ahead, and the initializers that it relies on stop being inputs. The other two functions
help to find those: the layers' weights, and the tensors that set the shapes which a fold assumed.

A `Scope` is the index of one graph, and `root` that of the main graph. An `OnnxNode` wraps a
`NodeProto`, and its `kind` is the operator.
"""

from collections.abc import Iterable

from onnx import TensorProto

from bnfold.onnx.model.scope import LAYERS, RECURRENT, OnnxNode, Scope, added_after

_WEIGHTED = (*LAYERS, "PRelu", "ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
_RESIZERS = ("Resize", "Upsample")
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)


def overridable_inputs(root: Scope, ir_version: int, keep_all: bool) -> set[str]:
    """The initializers that must stay inputs. No fold relies on their values.

    An exporter lists all initializers, and IR 3 demands it. Where few of the layers' weights are
    listed, somebody chose those inputs on purpose. `keep_all` is `--keep-initializer-inputs`.
    """
    listed = root.initializers.keys() & root.inputs
    nodes = (node for scope in root.walk() for node in scope.nodes)
    layers = (node for node in nodes if node.kind in (*LAYERS, "BatchNormalization"))
    weights = {name for node in layers for name in node.inputs if name in root.initializers}
    weights = weights or set(root.initializers)  # for a model whose layers read none directly
    by_exporter = ir_version < 4 or 2 * len(listed & weights) > len(weights)
    return set() if by_exporter and not keep_all else listed


def weights_of(scope: Scope) -> Iterable[str]:
    """The inputs that may be weights, biases or embedding tables. Activations are among them."""
    for node in scope.nodes:
        reads_stored = node.input(0) not in scope.producers  # no node computes its first input
        if node.kind in RECURRENT:
            yield from node.inputs[:4]  # X, W, R and B. A caller may well feed the first state.
        elif node.kind in _WEIGHTED or node.kind.endswith("Normalization"):
            yield from node.inputs
        elif node.kind == "Gather" and reads_stored:
            yield from node.inputs[:1]
        elif node.kind == "DequantizeLinear" and reads_stored:
            yield from node.inputs
        if node.kind == "MatMul":
            for add in added_after(scope, node)[-1:]:  # the Add of its bias, if it has one
                yield from add.inputs


def tensors_that_set_shapes(
    scope: Scope, nodes: Iterable[OnnxNode], seen: set[OnnxNode]
) -> Iterable[tuple[Scope, str]]:
    """The tensors whose values may decide the shapes at `nodes`, each with its graph.

    Those are all integer tensors upstream, and the inputs of a Resize, whose scales are floats.
    `seen` holds the nodes that earlier calls walked, so that none is walked twice.
    """
    stack = [(scope, node) for node in nodes]
    while stack:
        scope, node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        for name in node.reads():
            home = scope.home_of(name)
            if node.kind in _RESIZERS or home.type_of(name).dtype in _INDEX_TYPES:
                yield home, name
            if name in home.producers:
                stack.append((home, home.producers[name]))
