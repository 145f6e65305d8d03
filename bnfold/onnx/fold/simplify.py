"""Run onnxsim before folding."""

from bnfold.errors import InputError, first_line, needs_extra
from bnfold.onnx.model.owned import Model


def simplified(model: Model, keep_initializer_inputs: bool) -> Model:
    """Simplify a model with onnxsim. The result has no external data."""
    with needs_extra("simplify", "--simplify"):
        import onnxsim
    whole = model.in_memory()
    try:
        # Its own BatchNorm fold is left out, so that each BatchNorm is folded, or explained, by one set of rules.
        proto, _ = onnxsim.simplify(whole, skip_fuse_bn=True, mutable_initializer=keep_initializer_inputs)
    except Exception as error:  # it passes on whatever its C++ core or ONNX Runtime raises
        raise InputError(f"onnxsim failed: {first_line(error)}. Run without --simplify") from None
    return Model(proto, model.path)
