"""Check that two models take and give the same tensors, so that one can stand in for the other."""

from bnfold.onnx.model.scope import Scope
from bnfold.onnx.model.shapes import tensor_type


def interface_difference(first: Scope, second: Scope) -> str | None:
    """The first difference in the names, order or types of two main graphs' inputs and outputs."""
    first_inputs = _input_types(first)
    second_inputs = _input_types(second)
    if first_inputs.keys() != second_inputs.keys():
        return f"the models have different inputs: {list(first_inputs)} and {list(second_inputs)}"
    both_outputs = f"{first.outputs} and {second.outputs}"
    if set(first.outputs) != set(second.outputs):
        return f"the models have different outputs: {both_outputs}"
    if first.outputs != second.outputs:
        return f"the models give their outputs in another order: {both_outputs}"

    for name, dtype in first_inputs.items():
        if dtype != second_inputs[name]:
            return f"the input '{name}' has another type in each model"
    for name in first.outputs:
        types = {first.type_of(name).dtype, second.type_of(name).dtype}
        if len(types) > 1 and all(types):  # zero stands for a type that is not known
            return f"the output '{name}' has another type in each model"
    return None


def _input_types(root: Scope) -> dict[str, int]:
    fed = [value for value in root.graph.input if value.name not in root.initializers]
    return {value.name: tensor_type(value.type).dtype for value in fed}
