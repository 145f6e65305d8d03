"""Choose the tensors that verification compares."""

from collections.abc import Mapping

from onnx import TensorProto

from bnfold.core.precision import FLOAT64, Precision, coarsest
from bnfold.onnx.model.scope import OnnxNode, Scope
from bnfold.onnx.model.tensors import PRECISIONS
from bnfold.verification.compare import Probe

QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
# Steps that jump: a difference in the last bit of their input can change their result altogether.
_DECISIONS = {
    "ArgMax",
    "ArgMin",
    "Ceil",
    "Equal",
    "Floor",
    "Greater",
    "GreaterOrEqual",
    "Hardmax",
    "Less",
}
_DECISIONS |= {"LessOrEqual", "NonMaxSuppression", "Round", "Sign", "TopK", *QUANTIZERS}
_READABLE = {
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.FLOAT16,
    TensorProto.BOOL,
    TensorProto.INT64,
}
_READABLE |= {
    TensorProto.INT32,
    TensorProto.INT8,
    TensorProto.UINT8,
    TensorProto.INT16,
    TensorProto.UINT16,
}
_READABLE |= {TensorProto.UNDEFINED}


def choose_probes(first: Scope, second: Scope, edges: Mapping[str, str] | None) -> list[Probe]:
    """The outputs, and either the ends of the given folds or every inner tensor that both models name.

    Both scopes need their types. The result is in the order that `first` computes them.
    """

    def shared(name: str) -> bool:
        return all(
            (name in scope.producers or name in scope.initializers)
            and scope.type_of(name).dtype in _READABLE
            for scope in (first, second)
        )

    outputs = dict.fromkeys(first.outputs)
    inner = first.producers if edges is None else edges
    wanted = {
        name for name in inner if shared(name) and (edges or _is_float_in_both(first, second, name))
    }
    wanted.update(outputs)
    decisions: set[str] = set()
    for node in first.nodes:
        if _is_decision(first, second, node):
            ports = [
                name for name in (*node.inputs, *node.outputs) if name and name not in first.inputs
            ]
            if all(map(shared, ports)):
                wanted.update(ports)
                decisions.update(node.outputs)
    after = _decisions_upstream(first, decisions)
    precisions = _precisions(first), _precisions(second)
    varying = _varying(first) | _varying(second)
    return [
        Probe(
            name,
            coarsest(*(known.get(name, FLOAT64) for known in precisions)),
            is_output=name in outputs,
            fold=edges.get(name) if edges else None,
            is_decision=name in decisions,
            after=after.get(name, frozenset()),
            reads=tuple(first.producers[name].inputs) if name in decisions else (),
            is_fixed=name not in varying,
            required=edges is None or name in edges,
        )
        for name in dict.fromkeys([*first.inputs, *first.initializers, *first.producers, *outputs])
        if name in wanted
    ]


def _is_float_in_both(first: Scope, second: Scope, name: str) -> bool:
    return all(
        scope.type_of(name).dtype in (*PRECISIONS, TensorProto.UNDEFINED)
        for scope in (first, second)
    )


def _is_decision(first: Scope, second: Scope, node: OnnxNode) -> bool:
    """Whether a node's result can flip at a tie. Only one that is the same in both models counts."""
    if node.kind not in _DECISIONS and node.kind != "Cast":
        return False
    if first.type_of(node.input(0)).dtype not in PRECISIONS or (
        node.kind == "Cast" and node.get("to") in PRECISIONS
    ):
        return False
    twin = second.producers.get(next(iter(node.outputs), ""))
    return twin is not None and (twin.kind, twin.inputs, twin.attributes) == (
        node.kind,
        node.inputs,
        node.attributes,
    )


def _decisions_upstream(scope: Scope, decisions: set[str]) -> dict[str, frozenset[str]]:
    after: dict[str, frozenset[str]] = {}
    for node in scope.nodes if decisions else ():
        inherited = [after[name] for name in node.reads() if name in after]
        inherited += [frozenset([name]) for name in node.reads() if name in decisions]
        if inherited:
            after |= dict.fromkeys(node.outputs, inherited[0].union(*inherited[1:]))
    return after


def _varying(scope: Scope) -> set[str]:
    """The tensors that are computed from the values of inputs."""
    found = set(scope.inputs).difference(scope.initializers)
    for node in scope.nodes:
        if node.kind not in ("Shape", "Size") and not found.isdisjoint(node.reads()):
            found.update(node.outputs)
    return found


def _precisions(scope: Scope) -> dict[str, Precision]:
    """The coarsest type that each tensor was computed through, which limits how exact it can be."""
    found: dict[str, Precision] = {}
    for node in scope.nodes:
        dtypes = {
            scope.type_of(name).dtype or TensorProto.FLOAT
            for name in (*node.inputs[:1], *node.outputs)
        }
        dtypes.update(
            kind.dtype
            for body in node.bodies
            for inner in body.walk()
            for kind in inner.types.values()
        )
        reads = [
            name
            for name in node.reads()
            if name in found or (name in scope.inputs and name not in scope.initializers)
        ]
        if reads:  # what comes from weights alone is exact, whatever type they are stored in
            own = (PRECISIONS[dtype] for dtype in dtypes if dtype in PRECISIONS)
            found |= dict.fromkeys(
                node.outputs, coarsest(*own, *(found.get(name, FLOAT64) for name in reads))
            )
    for name in scope.producers.keys() - found.keys():
        found[name] = PRECISIONS.get(scope.type_of(name).dtype or TensorProto.FLOAT, FLOAT64)
    return found
