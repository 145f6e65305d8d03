"""Which tensors hold the same value on every run, and what that value is.

A BatchNorm can be folded into a layer only if the parameters of both are constants. A constant is
an initializer that no caller can override, a Constant node, the Shape of a tensor of fixed size, or
the result of arithmetic on those. Values are computed only on request, so a large model need not
fit in memory.

The result of a DequantizeLinear of constants never changes either. But it does not count as a
constant, since a fold would then store it as floats; it is called *dequantized*. Every tensor that
is not a constant has an *obstacle*: the `Reason` that the report gives if it blocks a BatchNorm.

Shape inference (`shapes.py`) adds each graph and node in running order. A tensor is named by its
`Scope`, the index of the graph that reads it, and its name. An `OnnxNode` wraps a `NodeProto`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter

import numpy as np
import onnx
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.core.reasons import Reason
from bnfold.errors import InputError
from bnfold.onnx.model import tensors
from bnfold.onnx.model.blame import reading_node
from bnfold.onnx.model.evaluation import evaluate
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode, Scope

MAX_COMPUTED_BYTES = 2 << 30
"""The most bytes that the `_GROWING` operators of a model may add to their operands, in all."""
CASTS_AND_TRANSPOSES = ("Cast", "Identity", "Transpose")
"""The operators that exporters put on either side of a weight's DequantizeLinear."""

# fmt: off
_GROWING = {
    "Add", "Concat", "ConstantOfShape", "Div", "Equal", "Expand", "Gather", "Max", "Min", "Mod",
    "Mul", "Pad", "Pow", "Range", "Sub", "Tile", "Where",
}
"""The operators whose result can have more elements than their operands."""
_COMPUTABLE = _GROWING | {
    "Abs", "Cast", "Ceil", "Clip", "Exp", "Flatten", "Floor", "Identity", "Neg", "Reciprocal",
    "ReduceL2", "ReduceMean", "ReduceSum", "Reshape", "Slice", "Split", "Sqrt", "Squeeze",
    "Transpose", "Unsqueeze",
}
# fmt: on
_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
_QUANTIZED_INTEGERS: set[int] = {
    TensorProto.INT8,
    TensorProto.UINT8,
    TensorProto.INT16,
    TensorProto.UINT16,
}
# Every type that came after bfloat16 has 8 bits or fewer.
_QUANTIZED_TYPES = _QUANTIZED_INTEGERS | {
    dtype for dtype in TensorProto.DataType.values() if dtype > TensorProto.BFLOAT16
}
_MAX_EXPAND_BYTES = 1 << 20  # an Expand that adds more gives no constant
_CACHED_ELEMENTS = 1 << 14  # a larger result is computed again each time

_Key = tuple[Scope, str]
"""A name, with the graph that defines it."""


class Constants:
    """The constants of a model and all its subgraphs."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._opset = model.opset
        self._constant: dict[Scope, set[str]] = {}
        self._dequantized: set[_Key] = set()
        self._from_square_root: set[_Key] = set()
        self._obstacles: dict[_Key, Reason] = {}
        self._values: dict[_Key, Array] = {}
        self._computed_bytes = 0

    def is_constant(self, scope: Scope, name: str) -> bool:
        """Whether a tensor has the same value on every run, and a fold may compute with it."""
        return name in self._constant[scope.home_of(name)]

    def is_constant_or_dequantized(self, scope: Scope, name: str) -> bool:
        """Whether a tensor has the same value on every run, also if it must stay quantized."""
        return self.is_constant(scope, name) or _key(scope, name) in self._dequantized

    def has_square_root(self, scope: Scope, name: str) -> bool:
        """Whether a square root went into a constant. That marks a written-out BatchNorm."""
        return _key(scope, name) in self._from_square_root

    def obstacle(self, scope: Scope, names: Iterable[str]) -> Reason | None:
        """The obstacle of the first of these tensors that has one. Empty names are skipped."""
        for name in names:
            if name and not self.is_constant(scope, name):
                return self._obstacles.get(_key(scope, name), Reason.DYNAMIC_WEIGHTS)
        return None

    def optional(self, scope: Scope, name: str) -> Array | None:
        """A constant's value, or None for any other name."""
        return self.value(scope, name) if name and self.is_constant(scope, name) else None

    def value(self, scope: Scope, name: str) -> Array:
        """Read or compute a constant. Large ones are not cached, so that memory stays flat."""
        if name in scope.initializers:
            return self._model.read(scope.initializers[name])
        wanted = _key(scope, name)
        if wanted in self._values:
            return self._values[wanted]
        needs = self._needs_of(wanted)
        readers_left = Counter(need for each in needs.values() for need in each)
        found: dict[_Key, Array] = {}
        for key in TopologicalSorter(needs).static_order():
            found[key] = self._compute(key, {need[1]: found[need] for need in needs[key]})
            for need in needs[key]:  # free each operand after its last use
                readers_left[need] -= 1
                if not readers_left[need]:
                    del found[need]
        return found[wanted]

    def _needs_of(self, wanted: _Key) -> dict[_Key, set[_Key]]:
        """Each tensor on the way to a constant, with the operands that it is computed from."""
        needs: dict[_Key, set[_Key]] = {}
        stack = [wanted]  # no recursion, since a chain of constants can be very long
        while stack:
            key = stack.pop()
            home, name = key
            if key in needs:
                continue
            needs[key] = set()
            if name not in home.initializers and key not in self._values:
                needs[key] = {_key(home, operand) for operand in _operands(home.producers[name])}
                stack += needs[key]
        return needs

    def _compute(self, key: _Key, operands: dict[str, Array]) -> Array:
        home, name = key
        if name in home.initializers:
            return self._model.read(home.initializers[name])
        if key in self._values:
            return self._values[key]
        node = home.producers[name]
        result = self._evaluate(home, node, operands)[node.outputs.index(name)]
        if result.size <= _CACHED_ELEMENTS:
            self._values[key] = result
        return result

    def pieces(self, scope: Scope, name: str) -> Iterator[Array]:
        """A constant's numbers. Those in a data file come a little at a time, to save memory."""
        stored = scope.home_of(name).initializers.get(name)
        is_unwritten = name in self._model.pending  # a new weight, which is in no file yet
        if stored is None or not tensors.is_external(stored) or is_unwritten:
            yield self.value(scope, name)
            return
        for piece in tensors.span_of(stored).pieces():
            yield tensors.read_span(piece).view(tensors.numpy_type(stored.data_type))

    def initializers_behind(self, scope: Scope, names: Iterable[str]) -> set[str]:
        """The main graph's initializers that these tensors are, or are computed from.

        Tensors that vary from run to run are skipped. Once a fold relies on the result, it may no
        longer be listed among the inputs that a caller can override.
        """
        seen: set[_Key] = set()
        stack = [_key(scope, name) for name in names if name]
        while stack:
            home, name = stack.pop()
            if (home, name) in seen or not self.is_constant_or_dequantized(home, name):
                continue
            seen.add((home, name))
            if name in home.producers:
                stack += [_key(home, operand) for operand in _operands(home.producers[name])]
        return {name for home, name in seen if home.parent is None and name in home.initializers}

    def add_initializers(self, scope: Scope) -> None:
        """Start on a graph. A tensor with a quantization annotation must keep its value."""
        self._constant[scope] = (
            scope.initializers.keys() - scope.overridable - scope.quantization_annotated
        )
        self._set_obstacle(scope, scope.overridable, Reason.OVERRIDABLE)
        self._set_obstacle(scope, scope.quantization_annotated, Reason.QUANTIZED_FORM)

    def add_sizes(self, scope: Scope, name: str, sizes: Array) -> None:
        """Record a constant that follows from known sizes, although its operands may vary."""
        self._constant[scope].add(name)
        self._values[scope, name] = sizes

    def add_node(self, scope: Scope, node: OnnxNode) -> None:
        """Decide what a node's results are. Raises `InputError` past `MAX_COMPUTED_BYTES`."""
        kind = node.kind
        is_foreign_quantizer = node.is_custom and "quant" in kind.lower()
        is_annotated = not scope.quantization_annotated.isdisjoint(node.outputs)
        if is_foreign_quantizer or is_annotated or _dequantizes_by_cast(scope, node):
            self._set_obstacle(scope, node.outputs, Reason.QUANTIZED_FORM)
        elif kind == "DequantizeLinear":
            self._classify_dequantizer(scope, node)
        elif kind in CASTS_AND_TRANSPOSES and _key(scope, node.input(0)) in self._dequantized:
            self._set_obstacle(scope, node.outputs, Reason.QUANTIZED_FORM)
            is_still_float = kind != "Cast" or node.get("to") in tensors.PRECISIONS
            if is_still_float:
                self._dequantized.update((scope, name) for name in node.outputs)
        elif kind == "QuantizeLinear" and node.get("block_size"):  # one scale for each block
            self._set_obstacle(scope, node.outputs, Reason.BLOCKED_STEPS)
        elif kind == "Constant":
            if node.attributes.keys() & {"value", *_LITERALS}:  # not a sparse tensor or strings
                self._constant[scope].update(node.outputs)
        elif self._is_computable(scope, node):
            self._classify_arithmetic(scope, node)

    def _set_obstacle(self, scope: Scope, names: Iterable[str], reason: Reason) -> None:
        """Record why these tensors are not constants. The default is `DYNAMIC_WEIGHTS`."""
        self._obstacles.update({(scope, name): reason for name in names})

    def _classify_dequantizer(self, scope: Scope, node: OnnxNode) -> None:
        """A DequantizeLinear gives no constant. An input's obstacle may tell the user more."""
        reason = self.obstacle(scope, node.inputs)
        if reason is None and node.input(0) and node.input(1):
            self._dequantized.update((scope, name) for name in node.outputs)
        if reason not in (Reason.OVERRIDABLE, Reason.BLOCKED_STEPS):
            reason = Reason.QUANTIZED_FORM
        self._set_obstacle(scope, node.outputs, reason)

    def _classify_arithmetic(self, scope: Scope, node: OnnxNode) -> None:
        """The results are constants if the operands are. Otherwise they inherit their obstacle."""
        reason = self.obstacle(scope, _operands(node))
        if reason is None and self._has_legacy_meaning(node.kind):
            reason = Reason.NO_RULE
        if reason is None and node.kind in _GROWING:
            reason = self._count_growth(scope, node)
        if reason is None:
            self._constant[scope].update(node.outputs)
            reads_square_root = any(self.has_square_root(scope, name) for name in node.inputs)
            if node.kind == "Sqrt" or reads_square_root:
                self._from_square_root.update((scope, name) for name in node.outputs)
        elif reason is not Reason.DYNAMIC_WEIGHTS:
            self._set_obstacle(scope, node.outputs, reason)

    def _is_computable(self, scope: Scope, node: OnnxNode) -> bool:
        if node.kind == "BatchNormalization":
            # In training mode it may standardise a weight, as in timm's StdConv2d. onnx's
            # evaluator computes that rightly only from opset 14 on.
            return self._opset >= 14 and bool(node.get("training_mode"))
        if node.kind == "QuantizeLinear" and node.outputs and not node.get("precision"):
            # It rounds a float weight. `evaluate` divides in float32, and ignores `precision`.
            return scope.type_of(node.outputs[0]).dtype in _QUANTIZED_INTEGERS
        if node.kind == "CastLike":
            return bool(scope.type_of(node.input(1)).dtype)
        return node.kind in _COMPUTABLE

    def _has_legacy_meaning(self, kind: str) -> bool:
        """Whether an operator meant something else before opset 7. onnx cannot compute those."""
        if self._opset >= 7:
            return False
        if not onnx.defs.has(kind, 7):
            return True
        return bool(onnx.defs.get_schema(kind, 7).since_version > self._opset)

    def _count_growth(self, scope: Scope, node: OnnxNode) -> Reason | None:
        """Count the bytes that a node adds, so that a small file cannot fill the memory.

        Returns an obstacle if its result is not to be computed.
        """
        size = _bytes(scope, next(iter(node.outputs), ""))
        if size is None:
            return Reason.UNKNOWN_SHAPE
        largest_operand = max((_bytes(scope, name) or 0 for name in node.inputs), default=0)
        growth = max(size - largest_operand, 0)
        if node.kind == "Expand" and growth > _MAX_EXPAND_BYTES:
            return Reason.DYNAMIC_WEIGHTS  # such as an attention mask, which no fold needs
        self._computed_bytes += growth
        if self._computed_bytes > MAX_COMPUTED_BYTES:
            raise InputError(
                f"the model's constants would expand to over {MAX_COMPUTED_BYTES >> 30} GiB "
                f"at '{node.name}', which is bnfold's limit. Store them as initializers"
            )
        return None

    def _evaluate(self, scope: Scope, node: OnnxNode, operands: dict[str, Array]) -> list[Array]:
        if node.kind == "Constant":
            if "value" in node.attributes:
                return [self._model.read(node.attributes["value"].t)]
            name = next(name for name in _LITERALS if name in node.attributes)
            return [np.array(node.get(name), _LITERALS[name])]
        # This turns an error of a malformed node into an `InputError` that names the node.
        with reading_node(scope, node, self._opset, operands.get):
            if node.kind == "CastLike":
                dtype = tensors.numpy_type(scope.type_of(node.inputs[1]).dtype)
                return [operands[node.inputs[0]].astype(dtype)]
            return evaluate(node, self._opset, operands)


def _key(scope: Scope, name: str) -> _Key:
    return scope.home_of(name), name


def _dequantizes_by_cast(scope: Scope, node: OnnxNode) -> bool:
    """Whether a Cast widens a quantized tensor. A fold would store the result as floats."""
    if node.kind not in ("Cast", "CastLike") or node.get("to") in _QUANTIZED_INTEGERS:
        return False
    return scope.type_of(node.input(0)).dtype in _QUANTIZED_TYPES


def _operands(node: OnnxNode) -> list[str]:
    """The inputs whose values, and not only whose types, a node needs."""
    # A Shape node is a constant only through `add_sizes`, and needs no value of its input.
    count = {"Shape": 0, "CastLike": 1}.get(node.kind, len(node.inputs))
    return [name for name in node.inputs[:count] if name]


def _bytes(scope: Scope, name: str) -> int | None:
    """The size of a tensor, if it is known."""
    dtype, shape = scope.type_of(name)
    sizes = [size for size in shape or () if isinstance(size, int)]
    if not dtype or shape is None or len(sizes) < len(shape):
        return None
    return tensors.byte_size(dtype, sizes)
