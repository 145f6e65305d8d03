"""Cut a model at some inner tensors, so that each stretch between them can start from another model's values."""

from collections.abc import Mapping

import numpy as np
import onnx

from bnfold.core.arrays import Array
from bnfold.onnx.model.names import Names
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope, arrange


def cut(model: Model, examples: Mapping[str, Array]) -> tuple[Model, dict[str, str]]:
    """A copy that takes these tensors as inputs, and the names under which it still computes each."""
    model.spill()
    proto = model.copy()
    graph, root = proto.graph, Scope(proto.graph)
    names = Names(root)
    computed = {
        name: names.fresh(f"{name}_computed") for name in examples if name in root.producers
    }
    for name, new in computed.items():
        node = root.producers[name]
        node.proto.output[node.outputs.index(name)] = new
        dtype = onnx.helper.np_dtype_to_tensor_dtype(examples[name].dtype)
        graph.input.append(
            onnx.helper.make_tensor_value_info(name, dtype, [None] * examples[name].ndim)
        )
    arrange(graph.value_info, [value for value in graph.value_info if value.name not in computed])
    return Model(proto, model.path, model.data_files), computed


def evened(expected: Array, actual: Array, negligible: float = 0) -> tuple[Array, Array]:
    """Scale each channel of both tensors to one size, so that an error in a quiet channel is not missed.

    Numbers that are under `negligible` in both count as equal.
    """
    if (
        expected.dtype.kind != "f"
        or expected.shape != actual.shape
        or expected.ndim < 2
        or not expected.size
    ):
        return expected, actual
    floor, wide = np.finfo(expected.dtype).smallest_normal, np.result_type(expected, np.float32)
    actual = np.where(np.maximum(np.abs(expected), np.abs(actual)) < negligible, expected, actual)
    for axis in 1, expected.ndim - 1:  # channels come first or last
        others = tuple(other for other in range(expected.ndim) if other != axis)
        size = (
            np.abs(expected)
            .max(others, keepdims=True, initial=floor, where=np.isfinite(expected))
            .astype(wide)
        )
        expected, actual = expected / size, actual / size
    return expected, actual
