"""Repair MXNet's exports. They set `spatial=0` on ordinary BatchNorms, which then cannot run."""

from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope


def mend_spatial_flags(model: Model) -> Model:
    """Set `spatial=1`, in place, where the statistics are vectors: one number for each channel."""
    if model.opset >= 9:  # the attribute is gone
        return model
    for scope in Scope(model.proto.graph).walk():
        for node in scope.nodes:
            is_per_position = node.kind == "BatchNormalization" and node.get("spatial") == 0
            if is_per_position and _is_vector(scope, node.input(1)):
                node.attributes["spatial"].i = 1
    return model


def _is_vector(scope: Scope, name: str) -> bool:
    home = scope.home_of(name)
    node = home.producers.get(name)
    tensor = node.get("value") if node and node.kind == "Constant" else home.initializers.get(name)
    return tensor is not None and len(tensor.dims) == 1
