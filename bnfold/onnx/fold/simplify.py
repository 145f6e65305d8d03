"""Run onnxsim before folding."""

from bnfold.errors import InputError, first_line, needs_extra
from bnfold.onnx.model.owned import Model


def simplified(model: Model, keep_initializer_inputs: bool) -> Model:
    """Simplify a model with onnxsim. The result has no external data."""
    with needs_extra("simplify", "--simplify"):
        import onnxsim
    whole = model.in_memory()
    # Paddle writes a dynamic size as -1, which onnxsim would take for the size.
    for value in *whole.graph.input, *whole.graph.output, *whole.graph.value_info:
        for size in value.type.tensor_type.shape.dim:
            if size.dim_value < 0:
                size.ClearField("dim_value")
    try:
        # Its own BatchNorm fold is off, so that one set of rules folds or explains each BatchNorm.
        proto, _ = onnxsim.simplify(
            whole, skip_fuse_bn=True, mutable_initializer=keep_initializer_inputs
        )
    except Exception as error:  # it passes on whatever its C++ core or ONNX Runtime raises
        raise InputError(f"onnxsim failed: {first_line(error)}. Run without --simplify") from None
    return Model(proto, model.path)
