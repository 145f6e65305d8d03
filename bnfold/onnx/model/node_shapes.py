"""Ask onnx for the types of one node's results, and correct its answer where it errs.

Shape inference (`shapes.py`) comes here for every ordinary node. onnx gets a model of that node
alone, with the types of its inputs and the values of the small constants among them. Then:

- A dynamic size that the node keeps or multiplies gets its symbol back, which onnx drops.
- A size on which onnx and ONNX Runtime may disagree becomes unknown, so that no fold relies on it.

Each size is a number, a symbol that stands for one dynamic size, or None if it is not known. A
`Scope` is the index of a graph, with the types found so far. An `OnnxNode` wraps a `NodeProto`; its
`kind` is the operator, as `domain::name` if that is not ONNX's own.
"""

from collections.abc import Container, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bnfold.core.arrays import Array
from bnfold.core.graph import Dim, Shape
from bnfold.onnx.model import sizes
from bnfold.onnx.model.constants import Constants
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import UNKNOWN_TYPE, OnnxNode, Scope, TensorType

SIZE_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
"""The types that models compute shapes in."""
_READS_FLOATS = {"OneHot", "Range", "Resize", "Upsample"}
"""The operators whose result's shape depends on the values of a float input."""
# fmt: off
_AXIS_BY_AXIS = {
    "AveragePool", "Conv", "ConvTranspose", "DepthToSpace", "LpPool", "MaxPool", "Pad", "Resize",
    "Upsample",
}
"""The operators that turn each size d into (a·d + b) // c, whatever the other sizes are."""
# fmt: on
_LARGE_PRIME = 1_000_003

AnyType = TensorType | bytes
"""The type of a tensor, or the serialised `TypeProto` of anything else, such as a sequence."""


class NodeInference:
    """onnx's inference for the nodes of one model. `constants` holds those found so far."""

    def __init__(self, model: Model, constants: Constants) -> None:
        self._constants = constants
        self._opset = model.opset
        self._imports = {entry.domain: entry.version for entry in model.proto.opset_import}
        self._answers: dict[object, list[AnyType]] = {}
        """A cache. Most models repeat a few nodes, and asking is the slow part."""

    def result_types(self, scope: Scope, node: OnnxNode, types: list[AnyType]) -> list[AnyType]:
        """The types of the node's results, or of the first few, given those of its inputs."""
        results = self._ask(scope, node, types, self._opset)
        if node.kind not in _AXIS_BY_AXIS:
            return results
        source = types[0]
        result = results[0]
        assert isinstance(source, TensorType) and isinstance(result, TensorType)
        if source.shape is None or result.shape is None:
            return results
        disputed = self._disputed_axes(scope, node, types, source.shape, result)
        found: list[Dim] = []
        for axis, size in enumerate(source.shape):
            if axis in disputed:
                found.append(None)
            elif result.shape[axis] is None and isinstance(size, str):
                found.append(self._scaled_symbol(scope, node, types, source, axis))
            else:
                found.append(result.shape[axis])
        others = [] if disputed else results[1:]  # a MaxPool's indices share the disputed sizes
        return [TensorType(result.dtype, tuple(found)), *others]

    def _scaled_symbol(
        self, scope: Scope, node: OnnxNode, types: list[AnyType], source: TensorType, axis: int
    ) -> Dim:
        """The result's size on an axis where the input's is a symbol h, if it is a multiple of h.

        Ask onnx again with a large prime p for h. A node that turns p into 2·p turns h into 2·h.
        """
        shape = source.shape or ()
        trial = tuple(_LARGE_PRIME if isinstance(size, str) else size for size in shape)
        trial_types = [TensorType(source.dtype, trial), *types[1:]]
        found = self._ask(scope, node, trial_types, self._opset)[0]
        if isinstance(found, bytes) or found.shape is None or len(found.shape) != len(shape):
            return None
        return sizes.product([shape[axis], found.shape[axis]], divisors=[_LARGE_PRIME])

    def _disputed_axes(
        self, scope: Scope, node: OnnxNode, types: list[AnyType], source: Shape, result: TensorType
    ) -> Sequence[int]:
        """The axes of a node's result to which ONNX Runtime may give another size than onnx."""
        inferred = result.shape or ()
        spatial = range(2, len(source))
        pads_to_same = node.get("auto_pad") in ("SAME_LOWER", "SAME_UPPER")
        if node.kind == "ConvTranspose":
            lost_axes = len(inferred) < len(source)  # as onnx does for a small output_shape
            if lost_axes or (pads_to_same and any(node.get("output_padding", ()))):
                return spatial
        elif node.kind.endswith("Pool"):
            if pads_to_same and max(node.get("dilations", [1])) > 1:
                return spatial
            # Runtimes drop a last window that starts past the input. Older opsets count it.
            rounds_up = node.get("ceil_mode") and self._opset < 22
            if rounds_up and self._ask(scope, node, types, opset=22)[0] != result:
                return spatial
        elif node.kind in ("Resize", "Upsample"):
            # onnx scales in float64, and the runtime in float32. So 10 · 0.7 may be 6 or 7.
            scales = self._constants.optional(scope, node.input(2 if self._opset > 10 else 1))
            if scales is None:
                scales = np.array(node.get("scales", ()), np.float32)
            axes = [axis % len(source) for axis in node.get("axes", range(len(source)))]
            return [
                axis
                for axis, scale in zip(axes, scales, strict=False)
                if isinstance(source[axis], int)
                and int(np.float32(source[axis]) * scale) != inferred[axis]
            ]
        return ()

    def _ask(self, scope: Scope, node: OnnxNode, types: list[AnyType], opset: int) -> list[AnyType]:
        """onnx's own answer for the node in this opset."""
        values = {
            name: self._constants.value(scope, name)
            for name in node.inputs
            if self._may_set_shape(scope, node, name)
        }
        question = (
            (node.kind, opset, *types),
            tuple(attribute.SerializeToString() for attribute in node.attributes.values()),
            tuple(values[name].tobytes() if name in values else bool(name) for name in node.inputs),
            tuple(map(bool, node.outputs)),
        )
        if question not in self._answers:
            imports = self._imports | {"": opset}
            self._answers[question] = _infer_alone(node, types, values, imports)
        return self._answers[question]

    def _may_set_shape(self, scope: Scope, node: OnnxNode, name: str) -> bool:
        """Whether an input is a small constant whose value inference may read."""
        dtype, shape = scope.type_of(name)
        has_right_type = dtype in SIZE_TYPES or node.kind in _READS_FLOATS
        is_short_vector = sizes.length(shape) is not None  # or a scalar
        return has_right_type and is_short_vector and self._constants.is_constant(scope, name)


def _infer_alone(
    node: OnnxNode, types: list[AnyType], values: dict[str, Array], imports: dict[str, int]
) -> list[AnyType]:
    """Run onnx's inference on a model of one node, whose inputs have these types and values."""
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in imports.items())
    graph = model.graph
    graph.node.append(node.proto if node.is_custom else node.standalone())
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in values.items())
    symbols: set[Dim] = set()  # those of the inputs. Any other in the answer is made up by onnx.
    has_untyped_input = False
    for name, given in zip(node.inputs, types, strict=True):
        if isinstance(given, bytes):
            graph.input.add(name=name).type.ParseFromString(given)
        elif name and not given.dtype:
            has_untyped_input = True
        elif name and name not in values:
            graph.input.append(helper.make_tensor_value_info(name, *given))
            symbols.update(given.shape or ())
    if node.kind == "Einsum":  # onnx copies the first operand's sizes, though a 1 would broadcast
        symbols.clear()
    found: dict[str, AnyType] = {}
    for value in onnx.shape_inference.infer_shapes(model).graph.value_info:
        # onnx treats an untyped input, say a Slice's steps, as left out. So trust only the dtype.
        if has_untyped_input:
            found[value.name] = TensorType(value.type.tensor_type.elem_type)
        else:
            found[value.name] = parse_type(value.type, symbols)
    return [found.get(name, UNKNOWN_TYPE) for name in node.outputs]


def parse_type(proto: onnx.TypeProto, symbols: Container[Dim] = ()) -> AnyType:
    """Read a type. A size becomes None unless it is a positive number or one of `symbols`."""
    if not proto.HasField("tensor_type"):
        return bytes(proto.SerializeToString()) or UNKNOWN_TYPE
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return TensorType(tensor.elem_type)
    # A size of 0 is believed only of an integer vector, such as the shape of a scalar.
    smallest = 0 if tensor.elem_type in SIZE_TYPES and len(tensor.shape.dim) == 1 else 1
    shape: list[Dim] = []
    for dim in tensor.shape.dim:
        if dim.HasField("dim_value") and dim.dim_value >= smallest:
            shape.append(dim.dim_value)
        else:
            shape.append(dim.dim_param if dim.dim_param in symbols else None)
    return TensorType(tensor.elem_type, tuple(shape))
