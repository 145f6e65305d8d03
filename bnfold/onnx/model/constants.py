"""Which names hold the same value on every run, and what that value is."""

import math
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto

from bnfold.core.arrays import Array
from bnfold.core.reasons import Reason
from bnfold.errors import InputError, first_line
from bnfold.onnx.model import tensors
from bnfold.onnx.model.blame import Malformed, infer_outputs, reading_node
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode, Scope

MAX_COMPUTED_BYTES = 2 << 30
"""The most memory that computed constants may take, beyond that of the constants they are computed from."""

_GROWING = {"ConstantOfShape", "Expand", "Range", "Tile", "Pad", "Concat", "Gather", "Where"}
_GROWING |= {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Equal", "Mod"}
_COMPUTABLE = _GROWING | {
    "Abs",
    "Cast",
    "Clip",
    "Exp",
    "Flatten",
    "Identity",
    "Neg",
    "Reciprocal",
    "Reshape",
}
_COMPUTABLE |= {
    "Slice",
    "Split",
    "Sqrt",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
    "ReduceL2",
    "ReduceMean",
    "ReduceSum",
}
_COMPUTABLE |= {"Ceil", "Floor"}
_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
_LEVEL_TYPES: set[int] = {
    TensorProto.INT8,
    TensorProto.UINT8,
    TensorProto.INT16,
    TensorProto.UINT16,
}
_QUANTIZED_TYPES = _LEVEL_TYPES | {
    dtype for dtype in TensorProto.DataType.values() if dtype > TensorProto.BFLOAT16
}
AFTER_DEQUANTIZING = ("Cast", "Identity", "Transpose")
"""What exporters put between a quantized weight and its layer."""
_CACHED_ELEMENTS = 1 << 14
_UNKNOWN_SIZE = -1

_Key = tuple[Scope, str]


class Constants:
    def __init__(self, model: Model, root: Scope) -> None:
        self._model, self._opset = model, model.opset
        self._constant: dict[Scope, set[str]] = {}
        self._reasons: dict[_Key, Reason] = {}
        self._cache: dict[_Key, Array] = {}
        self._grown: dict[OnnxNode, int] = {}
        self._growth = 0
        self._dequantized: set[_Key] = set()
        self._rooted: set[_Key] = set()
        self._knows_sizes = self._opset >= 22 or not any(
            _may_drop_window(n) for s in root.walk() for n in s.nodes
        )
        for scope in root.walk():
            self._constant[scope] = scope.initializers.keys() - scope.overridable - scope.annotated
            self._reasons |= {(scope, name): Reason.OVERRIDABLE for name in scope.overridable}
            self._reasons |= {(scope, name): Reason.QUANTIZED_FORM for name in scope.annotated}
            for node in scope.nodes:
                self._classify(scope, node)

    def has(self, scope: Scope, name: str) -> bool:
        return name in self._constant[scope.home_of(name) if scope.parent else scope]

    def is_fixed(self, scope: Scope, name: str) -> bool:
        """Whether a name is constant or a dequantized constant. The latter must never be written back as floats."""
        return self.has(scope, name) or (scope.home_of(name), name) in self._dequantized

    def has_root(self, scope: Scope, name: str) -> bool:
        """Whether a square root went into a constant, as into a frozen BatchNorm's scale."""
        return (scope.home_of(name), name) in self._rooted

    def obstacle(self, scope: Scope, names: Iterable[str]) -> Reason | None:
        """Why some of these are not constant. Names left empty are fine."""
        for name in names:
            if name and not self.has(scope, name):
                return self._reasons.get((scope.home_of(name), name), Reason.DYNAMIC_WEIGHTS)
        return None

    def optional(self, scope: Scope, name: str) -> Array | None:
        return self.value(scope, name) if name and self.has(scope, name) else None

    def value(self, scope: Scope, name: str) -> Array:
        """Read or compute a constant. Large values are not cached, so that one weight at a time is in memory."""
        wanted = scope.home_of(name), name
        if (tensor := wanted[0].initializers.get(name)) is not None:
            return self._model.read(tensor)
        found: dict[_Key, Array] = {}
        stack = [wanted]
        while stack:
            home, current = key = stack.pop()
            if key in found or key in self._cache:
                found[key] = found[key] if key in found else self._cache[key]
            elif current in home.initializers:
                found[key] = self._model.read(home.initializers[current])
            else:
                node = home.producers[current]
                needs = [(home.home_of(operand), operand) for operand in _operands(node)]
                if missing := [need for need in needs if need not in found]:
                    stack += [key, *missing]
                    continue
                results = self._evaluate(home, node, {need[1]: found[need] for need in needs})
                for output, result in zip(node.outputs, results, strict=False):
                    found[home, output] = result
                    if result.size <= _CACHED_ELEMENTS:
                        self._cache[home, output] = result
        return found[wanted]

    def sources(self, scope: Scope, names: Iterable[str]) -> set[str]:
        """The main graph's initializers that the constants among `names` come from."""
        seen: set[_Key] = set()
        stack = [
            (scope.home_of(name), name) for name in names if name and self.is_fixed(scope, name)
        ]
        while stack:
            home, name = key = stack.pop()
            if key not in seen and name in home.producers:
                stack += [
                    (home.home_of(n), n)
                    for n in _operands(home.producers[name])
                    if self.is_fixed(home, n)
                ]
            seen.add(key)
        return {name for home, name in seen if home.parent is None and name in home.initializers}

    def computed_pads(self) -> dict[OnnxNode, Array]:
        """The nodes that give a Pad its amounts, with their results. Exporters compute even fixed ones."""
        pads = (
            (scope, node.input(1))
            for scope in self._constant
            for node in scope.nodes
            if node.kind == "Pad"
        )
        makers = (
            (scope, name, scope.producers.get(name))
            for scope, name in pads
            if self.has(scope, name)
        )
        return {
            node: self.value(scope, name)
            for scope, name, node in makers
            if node and node.kind != "Constant" and len(node.outputs) == 1
        }

    def _classify(self, scope: Scope, node: OnnxNode) -> None:
        kind, outputs = node.kind, node.outputs
        widens_integers = (
            kind in ("Cast", "CastLike") and scope.type_of(node.input(0)).dtype in _QUANTIZED_TYPES
        )
        if (
            widens_integers and node.get("to") not in _LEVEL_TYPES
        ) or not scope.annotated.isdisjoint(outputs):
            self._reasons |= {(scope, name): Reason.QUANTIZED_FORM for name in outputs}
        elif kind == "DequantizeLinear" or (
            kind in AFTER_DEQUANTIZING
            and (scope.home_of(node.input(0)), node.input(0)) in self._dequantized
        ):
            reason = self.obstacle(scope, node.inputs) if kind == "DequantizeLinear" else None
            is_whole = kind != "DequantizeLinear" or (node.input(0) and node.input(1))
            if (
                reason is None
                and is_whole
                and (kind != "Cast" or node.get("to") in tensors.PRECISIONS)
            ):
                self._dequantized.update((scope, name) for name in outputs)
            reason = (
                reason
                if reason in (Reason.OVERRIDABLE, Reason.BLOCKED_STEPS)
                else Reason.QUANTIZED_FORM
            )
            self._reasons |= {(scope, name): reason for name in outputs}
        elif kind == "QuantizeLinear" and node.get("block_size"):
            self._reasons |= {(scope, name): Reason.BLOCKED_STEPS for name in outputs}
        elif "::" in kind and "quant" in kind.lower():  # a quantizer that is not ONNX's own
            self._reasons |= {(scope, name): Reason.QUANTIZED_FORM for name in outputs}
        elif kind == "Constant":
            self._constant[scope].update(
                outputs if node.attributes.keys() & {"value", *_LITERALS} else ()
            )
        elif kind == "Shape" and node.inputs:
            if (
                self._knows_sizes
                and scope.type_of(node.inputs[0]).shape is not None
                and _UNKNOWN_SIZE not in _sizes(scope, node)
            ):
                self._constant[scope].update(outputs)
        elif (
            kind in _COMPUTABLE
            or self._standardises(node)
            or _rounds_to_levels(scope, node)
            or (kind == "CastLike" and scope.type_of(node.input(1)).dtype)
        ):
            reason = self.obstacle(scope, _operands(node))
            if reason is None and self._has_legacy_meaning(kind):
                self._reasons |= {(scope, name): Reason.NO_RULE for name in outputs}
            elif reason is None or self._picks_known_sizes(scope, node):
                self._constant[scope].update(outputs)
                if kind == "Sqrt" or any(self.has_root(scope, name) for name in node.inputs):
                    self._rooted.update((scope, name) for name in outputs)
                self._charge(node, *self._inferred_bytes(scope, node))
            elif reason is not Reason.DYNAMIC_WEIGHTS:
                self._reasons |= {(scope, name): reason for name in outputs}

    def _has_legacy_meaning(self, kind: str) -> bool:
        """Whether an operator meant something else before opset 7. onnx's reference evaluator cannot compute those."""
        return self._opset < 7 and not (
            onnx.defs.has(kind, 7) and onnx.defs.get_schema(kind, 7).since_version <= self._opset
        )

    def _standardises(self, node: OnnxNode) -> bool:
        """Whether the node may standardise a weight, as in timm's StdConv2d. onnx computes that right from opset 14."""
        return (
            node.kind == "BatchNormalization"
            and self._opset >= 14
            and bool(node.get("training_mode"))
        )

    def _picks_known_sizes(self, scope: Scope, node: OnnxNode) -> bool:
        """Whether the node picks only known sizes from a shape, as `x.size(1)` does if just the batch is dynamic."""
        source = scope.producers.get(node.input(0)) if node.kind in ("Gather", "Slice") else None
        if (
            not self._knows_sizes
            or source is None
            or source.kind != "Shape"
            or self.obstacle(scope, node.inputs[1:])
        ):
            return False
        return scope.type_of(source.input(0)).shape is not None and _UNKNOWN_SIZE not in self.value(
            scope, node.outputs[0]
        )

    def _inferred_bytes(self, scope: Scope, node: OnnxNode) -> tuple[int, int]:
        if node.kind not in _GROWING:
            return 0, 0
        sizes = [_bytes(*scope.type_of(name)) for name in (*node.outputs[:1], *node.inputs)]
        return sizes[0], max(sizes[1:], default=0)

    def _charge(self, node: OnnxNode, result_bytes: int, operand_bytes: int) -> None:
        growth = max(result_bytes - operand_bytes, 0)
        self._growth += growth - self._grown.get(node, 0)
        self._grown[node] = growth
        if self._growth > MAX_COMPUTED_BYTES:
            raise InputError(
                f"the model's constants would expand to over {MAX_COMPUTED_BYTES >> 30} GiB at '{node.name}', "
                "which is bnfold's limit. Store them as initializers"
            )

    def _evaluate(self, scope: Scope, node: OnnxNode, operands: dict[str, Array]) -> list[Array]:
        if node.kind == "Constant":
            if "value" in node.attributes:
                return [self._model.read(node.attributes["value"].t)]
            return [
                np.array(node.get(name), dtype)
                for name, dtype in _LITERALS.items()
                if name in node.attributes
            ]
        if node.kind == "Shape":
            return [_sizes(scope, node)]
        with reading_node(scope, node, self._opset, operands.get):
            if node.kind == "Identity":
                return [operands[node.inputs[0]]]
            if node.kind in _BY_HAND:
                return [_BY_HAND[node.kind](node, operands)]
            if node.kind == "CastLike":
                return [
                    operands[node.inputs[0]].astype(
                        tensors.numpy_type(scope.type_of(node.inputs[1]).dtype)
                    )
                ]
            if node.kind in _GROWING:
                result = infer_outputs(scope, node, self._opset, operands.get)[
                    node.outputs[0]
                ].tensor_type
                size = _bytes(result.elem_type, [dim.dim_value for dim in result.shape.dim])
                self._charge(node, size, max(array.nbytes for array in operands.values()))
            return _by_reference(node, self._opset, operands)


def _by_reference(node: OnnxNode, opset: int, operands: dict[str, Array]) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

    graph = onnx.helper.make_graph(
        [node.standalone()], "one", [], [onnx.ValueInfoProto(name=n) for n in node.outputs]
    )
    try:
        with np.errstate(all="ignore"):
            return list(
                map(np.asarray, ReferenceEvaluator(graph, opsets={"": opset}).run(None, operands))
            )
    except (
        Exception
    ) as error:  # only onnx's code runs here, and it reports bad arguments with any type
        raise Malformed(f"onnx cannot compute it: {first_line(error)}") from None


def _may_drop_window(node: OnnxNode) -> bool:
    """Before opset 22, inference counts a pool's last window even if it starts past the input. Runtimes do not."""
    if not node.kind.endswith("Pool") or not node.get("ceil_mode"):
        return False
    skips = any(
        stride > size
        for stride, size in zip(node.get("strides", ()), node.get("kernel_shape", ()), strict=False)
    )
    return skips or any(node.get("pads", ()))


def _rounds_to_levels(scope: Scope, node: OnnxNode) -> bool:
    """Whether a node is a QuantizeLinear that `_quantize` can compute."""
    if node.kind != "QuantizeLinear" or not node.outputs or node.get("precision"):
        return False
    return scope.type_of(node.outputs[0]).dtype in _LEVEL_TYPES


def _operands(node: OnnxNode) -> list[str]:
    """The inputs whose values, and not only whose types, a node needs."""
    used = (
        [] if node.kind == "Shape" else node.inputs[:1] if node.kind == "CastLike" else node.inputs
    )
    return [name for name in used if name]


def _integers(
    node: OnnxNode, operands: dict[str, Array], attribute: str, position: int
) -> list[int]:
    return [
        int(n)
        for n in (
            operands[node.input(position)].ravel()
            if node.input(position)
            else node.get(attribute, ())
        )
    ]


def _squeeze(node: OnnxNode, operands: dict[str, Array]) -> Array:
    data, axes = operands[node.inputs[0]], tuple(_integers(node, operands, "axes", 1))
    return (
        np.expand_dims(data, axes) if node.kind == "Unsqueeze" else np.squeeze(data, axes or None)
    )


def _slice(node: OnnxNode, operands: dict[str, Array]) -> Array:
    data = operands[node.inputs[0]]
    starts, ends, axes, steps = (
        _integers(node, operands, name, position)
        for position, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    cuts = [slice(None)] * data.ndim
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        cuts[axis] = python_slice(start, end, step, data.shape[axis])
    return np.asarray(data[tuple(cuts)])


def _quantize(node: OnnxNode, operands: dict[str, Array]) -> Array:
    """Divide in float32 and round half to even, as ONNX Runtime does. In float64, ties would round another way."""
    data, step = (operands[name].astype(np.float32) for name in node.inputs[:2])
    unsigned = np.zeros((), tensors.numpy_type(node.get("output_dtype") or TensorProto.UINT8))
    zero = operands[node.inputs[2]] if node.input(2) else unsigned
    shape = [-1] + [1] * (data.ndim - 1 - node.get("axis", 1) % data.ndim) if step.size > 1 else []
    with np.errstate(all="ignore"):
        levels = np.rint(data / step.reshape(shape)) + zero.reshape(shape if zero.size > 1 else [])
        return np.asarray(
            np.clip(levels, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
        ).astype(zero.dtype)


def python_slice(start: int, end: int, step: int, size: int) -> slice:
    """ONNX's Slice along one axis. Going backward, it clamps a start before the first element to that element."""
    return slice(max(start, -size), end, step)


# The reference operators get these wrong: unsorted axes, an empty list of axes, a backward start out of range.
_BY_HAND = {
    "QuantizeLinear": _quantize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": _squeeze,
}


def _sizes(scope: Scope, node: OnnxNode) -> Array:
    shape = scope.type_of(node.inputs[0]).shape or ()
    sizes = [size if isinstance(size, int) else _UNKNOWN_SIZE for size in shape]
    start, end = (
        node.attributes[name].i if name in node.attributes else None for name in ("start", "end")
    )
    return np.array(sizes[start:end], np.int64)


def _bytes(dtype: int, shape: Iterable[object] | None) -> int:
    if not dtype or shape is None:
        return 0
    return tensors.numpy_type(dtype).itemsize * math.prod(
        size if isinstance(size, int) else 0 for size in shape
    )
