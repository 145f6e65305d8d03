"""Find the linear branches that a sum adds up over one input."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from bnfold.core import numerics
from bnfold.core.arrays import ONE, ZERO, Array, compact
from bnfold.core.graph import Node, Value
from bnfold.core.kernels import Branch, choose_branches, merged_layer
from bnfold.core.layer import Layer
from bnfold.core.ops import IDENTITY, Affine, Role, Sum
from bnfold.core.plan import Merge, NotMerged
from bnfold.core.reasons import Blocked

MAX_DEPTH = 32
MERGED = "merged"
"""The kind of the nodes that a merge creates."""


@dataclass(slots=True)
class _Term:
    """`scale * layer(source) + shift`, or the same without a layer."""

    source: Value
    layer: Node | None
    scale: Array
    shift: Array
    nodes: list[Node]
    """The nodes that compute the term. A merge removes them."""
    operand: Value
    """The operand of the sum that this term is part of."""


def find_merge(root: Node, may_replace: Callable[[Node], bool]) -> Merge | None:
    """Plan one layer to replace the operands of a sum, nested sums included, that read the same input.

    None if no layer shares its input with another operand. Raises `NotMerged` if one does, and the merge is refused.
    """
    if not may_replace(root):
        return None
    sums: list[Node] = []
    operands = _operands(root, 1.0, sums, may_replace, 0)
    terms = [term for value, weight in operands for term in _terms(value, weight, may_replace)]
    by_source: dict[Value, list[_Term]] = defaultdict(list)
    for term in terms:
        by_source[term.source].append(term)
    refusal: NotMerged | None = None
    for source, group in by_source.items():
        if len(group) < 2 or not any(term.layer for term in group):
            continue
        branches = [
            Branch(_layer_of(term), compact(term.scale), compact(term.shift)) for term in group
        ]
        try:
            chosen = choose_branches(branches, source)
            merged = [group[index] for index in chosen]
            taken = {term.operand for term in merged}
            rest = [(value, weight) for value, weight in operands if value not in taken]
            # Refuse to merge only part of an operand, or to leave an operand that needs a factor other than ±1.
            if sum(term.operand in taken for term in terms) != len(merged) or any(
                abs(w) != 1 for _, w in rest
            ):
                raise NotMerged("they are scaled together with other operands")
            return _build(
                root, sums, merged, merged_layer([branches[index] for index in chosen]), rest
            )
        except NotMerged as error:
            refusal = refusal or error
    if refusal:
        raise refusal
    return None


def _layer_of(term: _Term) -> Layer | None:
    return term.layer.op if term.layer and isinstance(term.layer.op, Layer) else None


def _private_producer(value: Value, may_replace: Callable[[Node], bool]) -> Node | None:
    """The producer of a value, if the value has one reader and the producer can be removed with it."""
    node = value.producer
    if (
        node is None
        or value.pinned
        or len(value.readers) != 1
        or len(node.outputs) != 1
        or not may_replace(node)
    ):
        return None
    return node if all(other.precision is value.precision for other in node.inputs) else None


def _behind_identities(
    value: Value, may_replace: Callable[[Node], bool]
) -> tuple[Value, list[Node]]:
    skipped = []
    while (node := _private_producer(value, may_replace)) and node.op is IDENTITY:
        skipped.append(node)
        value = node.inputs[0]
    return value, skipped


def _operands(
    node: Node, weight: float, sums: list[Node], may_replace: Callable[[Node], bool], depth: int
) -> list[tuple[Value, float]]:
    assert isinstance(node.op, Sum)
    sums.append(node)
    found = []
    for value, factor in zip(node.inputs, node.op.weights, strict=True):
        source, skipped = _behind_identities(value, may_replace)
        inner = _private_producer(source, may_replace)
        if (
            inner
            and isinstance(inner.op, Sum)
            and depth < MAX_DEPTH
            and node.inputs.count(value) == 1
        ):
            sums += skipped
            found += _operands(inner, weight * factor, sums, may_replace, depth + 1)
        else:
            found.append((value, weight * factor))
    return found


def _terms(operand: Value, weight: float, may_replace: Callable[[Node], bool]) -> list[_Term]:
    """Expand an operand into terms. There are several if it is itself a scaled sum."""
    found: list[_Term] = []
    stack: list[tuple[Value, Array, Array, list[Node]]] = [(operand, weight * ONE, ZERO, [])]
    while stack:
        value, scale, shift, nodes = stack.pop()
        node = _private_producer(value, may_replace) if len(nodes) < MAX_DEPTH else None
        op = node.op if node else None
        if node and isinstance(op, Affine) and op.role is not Role.NORM_AFFINE:
            stack.append(
                (node.inputs[0], scale * op.scale, shift + scale * op.shift, [*nodes, node])
            )
        elif node and op is IDENTITY:
            stack.append((node.inputs[0], scale, shift, [*nodes, node]))
        elif node and isinstance(op, Sum) and len(set(node.inputs)) == len(node.inputs):
            for position, (inner, factor) in enumerate(zip(node.inputs, op.weights, strict=True)):
                stack.append((inner, scale * factor, ZERO if position else shift, [*nodes, node]))
        elif node and isinstance(op, Layer) and op.window is not None:
            source, skipped = _behind_identities(node.inputs[0], may_replace)
            found.append(_Term(source, node, scale, shift, [*nodes, node, *skipped], operand))
        else:
            found.append(_Term(value, None, scale, shift, nodes, operand))
    return found


def _build(
    root: Node, sums: list[Node], terms: list[_Term], op: Layer, rest: list[tuple[Value, float]]
) -> Merge:
    result, source = root.outputs[0], terms[0].source
    largest = terms[0].layer
    assert largest is not None
    output = (
        Value(largest.outputs[0].name, largest.outputs[0].shape, result.precision)
        if rest
        else result
    )
    layer = Node(largest.name, MERGED, op, [source], [output], largest.source)
    try:
        if op.precision.largest < 1e30:
            numerics.check_range(layer, op)
    except Blocked:
        raise NotMerged(f"the merged weights would not fit {op.precision.name}") from None
    remainder = None
    if rest:
        total = Sum((1.0, *(weight for _, weight in rest)))
        remainder = Node(
            root.name, MERGED, total, [output, *(value for value, _ in rest)], [result], root.source
        )
    replaced = {*sums, *(node for term in terms for node in term.nodes)}
    return Merge(sorted(replaced, key=lambda node: node.order), layer, remainder)
