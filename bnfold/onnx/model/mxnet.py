"""Repair MXNet's exports, which set `spatial=0` on ordinary BatchNorms. ONNX Runtime cannot run those."""

from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope


def mend_spatial_flags(model: Model) -> Model:
    """Set `spatial=1`, in place, where the statistics are vectors: that can only mean one number for each channel."""
    for scope in Scope(model.proto.graph).walk() if model.opset < 9 else ():
        for node in scope.nodes:
            if (
                node.kind == "BatchNormalization"
                and node.get("spatial") == 0
                and _is_vector(scope, node.input(1))
            ):
                node.attributes["spatial"].i = 1
    return model


def _is_vector(scope: Scope, name: str) -> bool:
    home = scope.home_of(name)
    node = home.producers.get(name)
    tensor = node.get("value") if node and node.kind == "Constant" else home.initializers.get(name)
    return tensor is not None and len(tensor.dims) == 1
