"""Replace a hard-swish that is written out in several ONNX operators by one HardSwish node.

    HardSwish(x) = x · clip(x/6 + 1/2, 0, 1)

Scalar arithmetic and clipping, in any order, compose to one *ramp*, `clip(a·x + b, low, high)`. So
the spelling does not matter. A product of two ramps over one `x` is a hard-swish if one of them is
a multiple of `x`, and the other a multiple of the gate `clip(x/6 + 1/2, 0, 1)`.

A `Workspace` is the model being edited. A `Context` gives the shapes and constants of one of its
graphs, and says which nodes `--keep` protects. An `OnnxNode` wraps a `NodeProto`.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.lift.context import Context
from bnfold.onnx.model.scope import OnnxNode, Scope
from bnfold.report.types import counted

FIRST_OPSET = 14
# The types that ONNX Runtime runs HardSwish in, each with a relative tolerance for a rounded 1/6.
_TOLERANCES: dict[int, float] = {TensorProto.FLOAT: 5e-7, TensorProto.FLOAT16: 5e-4}
_BINARY = ("Add", "Sub", "Mul", "Div", "Min", "Max")
_UNARY = ("Identity", "Relu", "Clip", "HardSigmoid")


class _Ramp(NamedTuple):
    """`clip(scale·x + shift, low, high)`, with a scale that is not zero."""

    scale: float = 1
    shift: float = 0
    low: float = -math.inf
    high: float = math.inf

    def then(self, other: "_Ramp") -> "_Ramp":
        """This ramp, followed by the other."""
        ends = (other.scale * end + other.shift for end in (self.low, self.high))
        low, high = sorted(min(max(end, other.low), other.high) for end in ends)
        return _Ramp(self.scale * other.scale, self.shift * other.scale + other.shift, low, high)

    @property
    def only_scales(self) -> bool:
        return self == _Ramp(self.scale)


class _Chain(NamedTuple):
    """Nodes in a row, which together apply a ramp to the tensor `source`."""

    source: str
    nodes: list[OnnxNode]
    ramp: _Ramp


class HardSwish(NamedTuple):
    """Nodes that compute `factor · HardSwish(source)`. The last of them gives the result."""

    scope: Scope
    nodes: list[OnnxNode]
    source: str
    factor: float
    dtype: int


def find_all(work: Workspace) -> list[HardSwish]:
    """Each written-out hard-swish of a model. No two share a node."""
    found = []
    taken: set[OnnxNode] = set()
    for context, node in work.nodes():
        is_product = node.kind == "Mul" and len(node.inputs) == 2 and len(node.outputs) == 1
        if not is_product or any(map(context.is_constant, node.inputs)) or context.is_kept(node):
            continue
        first, second = (_chain_to(context, name) for name in node.inputs)
        match = _match(context, node, first, second) or _match(context, node, second, first)
        if match and taken.isdisjoint(match.nodes):
            taken.update(match.nodes)
            found.append(match)
    return found


def rewrite_all(work: Workspace) -> list[HardSwish]:
    """Replace each written-out hard-swish, and return them."""
    found = find_all(work)
    if found:
        with work.editing() as editor:
            for each in found:
                _write(editor.graphs[each.scope], each)
    return found


def note(found: list[HardSwish], opset: int) -> str:
    """What the report says about those that were found, in a model with this opset."""
    count = counted(len(found), "written-out hard-swish", "written-out hard-swishes")
    new_nodes = sum(1 if each.factor == 1 else 2 for each in found)  # a factor needs a Mul
    saved = counted(sum(len(each.nodes) for each in found) - new_nodes, "operator")
    if opset >= FIRST_OPSET:
        return f"{count} became HardSwish: {saved} fewer."
    return f"Opset {opset} has no HardSwish for {count}. --opset {FIRST_OPSET} saves {saved}."


def _write(editor: GraphEditor, found: HardSwish) -> None:
    """Replace the nodes with a HardSwish, and a Mul if there is a factor."""
    result = found.nodes[-1].outputs[0]
    name = found.nodes[-1].proto.name
    # Some exporters list constants as model inputs too, so that a caller can override them. The
    # match relies on their values, so they must stop being inputs.
    editor.model_editor.forbid_overrides(editor.scope, found.nodes)
    if found.factor == 1:
        new = [editor.new_node("HardSwish", [found.source], result, name)]
    else:
        plain = editor.unique_name(f"{result}_unscaled")
        factor = editor.array(f"{result}_scale", found.dtype, np.array(found.factor))
        first_name = editor.unique_name(f"{name}_HardSwish") if name else ""
        new = [
            editor.new_node("HardSwish", [found.source], plain, first_name),
            editor.new_node("Mul", [plain, factor], result, name),
        ]
    editor.replace(found.nodes, new)


def _match(context: Context, product: OnnxNode, line: _Chain, gate: _Chain) -> HardSwish | None:
    """Try one operand of a Mul as the multiple of x, and the other as the gate."""
    scope = context.scope
    nodes = [*line.nodes, *gate.nodes, product]
    # All these tensors have one type. `max` skips the 0 that stands for a type not inferred.
    dtype = max(scope.type_of(name).dtype for node in nodes for name in node.inputs)
    if line.source != gate.source or not line.ramp.only_scales or dtype not in _TOLERANCES:
        return None

    def close(number: float, wanted: float) -> bool:
        return math.isclose(number, wanted, rel_tol=_TOLERANCES[dtype])

    # The gate must be top · clip(x/6 + 1/2, 0, 1), for some top other than 0.
    bottom, top = sorted((gate.ramp.low, gate.ramp.high), key=abs)
    if bottom != 0 or top == 0:
        return None
    if not close(gate.ramp.scale / top, 1 / 6) or not close(gate.ramp.shift / top, 1 / 2):
        return None
    # In x · relu6(x + 3) / 6 the factor is 6 so far. Take in the scales that follow, until it is 1.
    factor = line.ramp.scale * top
    while not close(factor, 1):
        result = nodes[-1].outputs[0]
        steps = (_step(context, reader) for reader in scope.readers.get(result, ()))
        scales = [step for step in steps if step and step.ramp.only_scales]
        if scales and scope.only_reader(result) and not context.is_kept(scales[0].nodes[0]):
            nodes += scales[0].nodes
            factor *= scales[0].ramp.scale
        elif any(step.ramp.scale == 1 or close(factor * step.ramp.scale, 1) for step in scales):
            # The next scale belongs to the hard-swish, but cannot be taken in: `--keep` protects
            # it, or the value before it has another reader.
            return None
        else:
            break
    # The factor that is left becomes a Mul, so the model's type must be able to hold it.
    limits = np.finfo(np.float16 if dtype == TensorProto.FLOAT16 else np.float32)
    if not float(limits.tiny) <= abs(factor) <= float(limits.max):
        return None
    return HardSwish(scope, nodes, line.source, 1 if close(factor, 1) else factor, dtype)


def _chain_to(context: Context, name: str) -> _Chain:
    """The longest chain that ends in a tensor, such that nothing else reads its results."""
    chain = _Chain(name, [], _Ramp())
    while context.scope.only_reader(chain.source):
        node = context.scope.producers.get(chain.source)
        step = _step(context, node) if node and not context.is_kept(node) else None
        if step is None:
            break
        chain = _Chain(step.source, step.nodes + chain.nodes, step.ramp.then(chain.ramp))
    return chain


def _step(context: Context, node: OnnxNode) -> _Chain | None:
    """One node as a ramp over its only input that is not constant, if it is one."""
    is_binary = node.kind in _BINARY and len(node.inputs) == 2 and all(node.inputs)
    if len(node.outputs) != 1 or not (is_binary or node.kind in _UNARY):
        return None
    source_position = 1 if is_binary and context.is_constant(node.inputs[0]) else 0
    source = node.input(source_position)
    # A constant with more axes than the source would add axes to it. A Clip's bounds never do.
    max_rank = len(context.shape(source) or ()) if is_binary else 1
    numbers = {
        position: _number(context, name, max_rank)
        for position, name in enumerate(node.inputs)
        if position != source_position and name
    }
    if not source or not all(map(math.isfinite, numbers.values())):
        return None
    with context.reading(node):  # reports a malformed attribute as the model's fault
        ramp = _ramp(node, numbers)
    if ramp is None or not ramp.scale or not ramp.low < ramp.high:
        return None
    return _Chain(source, [node], ramp)


def _ramp(node: OnnxNode, numbers: dict[int, float]) -> _Ramp | None:
    """`numbers` holds the node's constant inputs, by position."""
    number = next(iter(numbers.values()), 0)
    comes_first = 0 in numbers
    match node.kind:
        case "Identity":
            return _Ramp()
        case "Relu":
            return _Ramp(low=0)
        case "HardSigmoid":
            return _Ramp(float(node.get("alpha", 0.2)), float(node.get("beta", 0.5)), 0, 1)
        case "Clip":
            low = numbers.get(1, node.get("min", -math.inf))
            high = numbers.get(2, node.get("max", math.inf))
            return _Ramp(low=float(low), high=float(high))
        case "Max":
            return _Ramp(low=number)
        case "Min":
            return _Ramp(high=number)
        case "Add":
            return _Ramp(shift=number)
        case "Sub":
            return _Ramp(-1, number) if comes_first else _Ramp(shift=-number)
        case "Mul":
            return _Ramp(number)
        case _:  # Div
            return _Ramp(1 / number) if number and not comes_first else None


def _number(context: Context, name: str, max_rank: int) -> float:
    """The value of a constant with one element and at most `max_rank` axes. Otherwise NaN."""
    shape = context.shape(name)
    if shape is None or len(shape) > max_rank or set(shape) - {1} or not context.is_constant(name):
        return math.nan
    return float(context.constant(name).item())
