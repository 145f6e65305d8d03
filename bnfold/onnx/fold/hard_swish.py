"""Turn a written-out hard-swish into one HardSwish.

    HardSwish(x) = x · clip(x/6 + 1/2, 0, 1)

Scalar arithmetic and clipping, in any order, compose to one ramp, `clip(a·x + b, low, high)`. So
the spelling does not matter. A product of two ramps over one `x` is a hard-swish if one of them is
a multiple of `x`, and the other a multiple of the gate `clip(x/6 + 1/2, 0, 1)`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from bnfold.onnx.apply.editor import GraphEditor
from bnfold.onnx.lift.context import Context
from bnfold.onnx.model.scope import OnnxNode
from bnfold.report.types import counted

FIRST_OPSET = 14
# The types that ONNX Runtime runs HardSwish in, each with the share by which a stored 1/6 is off.
_ROUNDING: dict[int, float] = {TensorProto.FLOAT: 5e-7, TensorProto.FLOAT16: 5e-4}
_WITH_OPERAND = ("Add", "Sub", "Mul", "Div", "Min", "Max")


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


class _Step(NamedTuple):
    """A node that applies a ramp to the tensor `source`."""

    node: OnnxNode
    source: str
    ramp: _Ramp


class HardSwish(NamedTuple):
    """Nodes that compute `factor · HardSwish(source)`. The last of them gives the result."""

    nodes: list[OnnxNode]
    source: str
    factor: float
    dtype: int

    @property
    def saved_operators(self) -> int:
        return len(self.nodes) - 1 - (self.factor != 1)


def find_hard_swishes(context: Context) -> Iterator[HardSwish]:
    """Each written-out hard-swish of one graph. No two share a node."""
    taken: set[OnnxNode] = set()
    for node in context.scope.nodes:
        if node.kind != "Mul" or len(node.inputs) != 2 or len(node.outputs) != 1:
            continue
        if any(map(context.is_constant, node.inputs)) or context.is_kept(node):
            continue
        found = _match(context, node, *node.inputs) or _match(context, node, *node.inputs[::-1])
        if found and taken.isdisjoint(found.nodes):
            taken.update(found.nodes)
            yield found


def write_hard_swish(editor: GraphEditor, found: HardSwish) -> None:
    """Replace the nodes with a HardSwish, and a Mul if there is a factor."""
    last = found.nodes[-1]
    result = last.outputs[0]
    name = last.proto.name
    editor.owner.rely_on(editor.scope, found.nodes)
    if found.factor == 1:
        new = [editor.new_node("HardSwish", [found.source], result, name)]
    else:
        plain = editor.fresh(f"{result}_unscaled")
        factor = editor.constant(
            f"{result}_scale", found.dtype, (), lambda dtype: np.array(found.factor, dtype)
        )
        first_name = editor.fresh(f"{name}_HardSwish") if name else ""
        new = [
            editor.new_node("HardSwish", [found.source], plain, first_name),
            editor.new_node("Mul", [plain, factor], result, name),
        ]
    editor.replace(found.nodes, new)


def hard_swish_notes(found: list[HardSwish], opset: int) -> list[str]:
    """What the report says about those that were found, in a model with this opset."""
    if not found:
        return []
    count = counted(len(found), "written-out hard-swish", "written-out hard-swishes")
    saved = counted(sum(each.saved_operators for each in found), "operator")
    if opset >= FIRST_OPSET:
        return [f"{count} became HardSwish: {saved} fewer."]
    return [f"Opset {opset} has no HardSwish for {count}. --opset {FIRST_OPSET} saves {saved}."]


def _match(context: Context, product: OnnxNode, line_end: str, gate_end: str) -> HardSwish | None:
    """Try one operand of a Mul as the multiple of x, and the other as the gate."""
    gates = dict(_paths_to(context, gate_end))
    if len(gates) == 1:
        return None
    shared = ((name, path) for name, path in _paths_to(context, line_end) if name in gates)
    source, line = next(shared, ("", []))
    if not source or not _joined(line).only_scales:
        return None
    nodes = [*(step.node for step in (*line, *gates[source])), product]
    dtype = max(context.scope.type_of(name).dtype for node in nodes for name in node.inputs if name)
    if dtype not in _ROUNDING:
        return None

    def close(number: float, wanted: float) -> bool:
        return math.isclose(number, wanted, rel_tol=_ROUNDING[dtype])

    gate = _joined(gates[source])
    foot, top = sorted((gate.low, gate.high), key=abs)
    if foot or not top or not (close(gate.scale / top, 1 / 6) and close(gate.shift / top, 1 / 2)):
        return None
    factor = _joined(line).scale * top
    # Take in the scales that follow, until they make up for the gate's height.
    while not close(factor, 1):
        paths = list(_scales_after(context, nodes[-1].outputs[0]))
        if paths and all(_is_private(context, step) for step in paths[0]):
            nodes += [step.node for step in paths[0]]
            factor *= _joined(paths[0]).scale
        elif any(close(factor * _joined(path).scale, 1) for path in paths):
            return None  # the hard-swish ends there, and something else needs its product
        else:
            break
    limits = np.finfo(np.float16 if dtype == TensorProto.FLOAT16 else np.float32)
    if not float(limits.tiny) <= abs(factor) <= float(limits.max):
        return None
    return HardSwish(nodes, source, 1 if close(factor, 1) else factor, dtype)


def _joined(steps: list[_Step]) -> _Ramp:
    ramp = _Ramp()
    for step in steps:
        ramp = ramp.then(step.ramp)
    return ramp


def _is_private(context: Context, step: _Step) -> bool:
    return context.scope.only_reader(step.source) is step.node and not context.is_kept(step.node)


def _paths_to(context: Context, name: str) -> Iterator[tuple[str, list[_Step]]]:
    """Each tensor that `name` is a ramp of, nearest first, with the steps from it to `name`."""
    path: list[_Step] = []
    while True:
        yield name, path
        node = context.scope.producers.get(name)
        if node is None or context.is_kept(node) or not context.scope.only_reader(name):
            return
        step = _step(context, node)
        if step is None:
            return
        name = step.source
        path = [step, *path]


def _scales_after(context: Context, name: str) -> Iterator[list[_Step]]:
    """Each path from a tensor, past any Identity nodes, to a scale by one number."""
    stack: list[tuple[str, list[_Step]]] = [(name, [])]
    while stack:
        name, path = stack.pop()
        for node in context.scope.readers.get(name, ()):
            step = _step(context, node)
            if step and node.kind == "Identity":
                stack.append((node.outputs[0], [*path, step]))
            elif step and step.ramp.only_scales:
                yield [*path, step]


def _step(context: Context, node: OnnxNode) -> _Step | None:
    """A node as a ramp over its one input that is not constant, if it is one."""
    has_operand = node.kind in _WITH_OPERAND and len(node.inputs) == 2
    is_unary = node.kind in ("Identity", "Relu", "Clip", "HardSigmoid")
    if len(node.outputs) != 1 or not (has_operand or is_unary):
        return None
    position = int(has_operand and context.is_constant(node.inputs[0]))
    source = node.input(position)
    numbers = {
        place: _number(context, name, source, has_operand)
        for place, name in enumerate(node.inputs)
        if place != position and name
    }
    if not source or not all(map(math.isfinite, numbers.values())) or (has_operand and not numbers):
        return None
    with context.reading(node):
        ramp = _ramp(node, numbers)
    if ramp is None or not ramp.scale or not ramp.low < ramp.high:
        return None
    return _Step(node, source, ramp)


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
        case _:
            return _Ramp(1 / number) if number and not comes_first else None


def _number(context: Context, name: str, source: str, broadcasts: bool) -> float:
    """A constant's one number. NaN if it is anything else, or may add axes to `source`."""
    is_large = any(isinstance(size, int) and size > 1 for size in context.shape(name) or ())
    if is_large or not context.is_constant(name):
        return math.nan
    value = context.constant(name)
    adds_axes = broadcasts and value.ndim > len(context.shape(source) or ())
    if value.size != 1 or value.dtype.kind != "f" or adds_axes:
        return math.nan
    return float(value.item())
