"""Run onnxsim before folding (`--simplify`), and advise that where it would help.

bnfold itself does no general constant folding. A `Model` is a `ModelProto` whose weights may lie on
disk, and a `Workspace` is a model with its shapes and constants worked out.
"""

from bnfold.errors import InputError, first_line, needs_extra
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.model.owned import Model

_LARGE_SHARE = 0.2
_FEWEST_NODES = 10


def simplified(model: Model, keep_initializer_inputs: bool) -> Model:
    """Simplify a model with onnxsim. The result has no external data.

    With `keep_initializer_inputs`, a caller can still override weights that are also graph inputs.
    """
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


def simplify_advice(work: Workspace) -> list[str]:
    """A note for the report, if much of the model is arithmetic on shapes that never change."""
    shapes = [work.root.type_of(name).shape for name in work.root.inputs]
    # If the inputs' shapes are fixed, so are all others, even those that inference did not find.
    all_fixed = all(
        shape is not None and all(isinstance(size, int) for size in shape) for shape in shapes
    )
    count = 0
    sizes: set[str] = set()  # the tensors that are computed from shapes and constants alone
    for context, node in work.nodes():
        variables = (name for name in node.reads() if not context.is_constant(name))
        reads_sizes = not sizes.isdisjoint(node.inputs) and sizes.issuperset(variables)
        if node.outputs and (node.kind == "Shape" or reads_sizes):
            sizes.update(node.outputs)
            if all_fixed or context.is_constant(node.outputs[0]):
                count += 1
    total = sum(node.kind != "Constant" for _, node in work.nodes())
    if count < max(_FEWEST_NODES, _LARGE_SHARE * total):
        return []
    return [
        f"{count:,} nodes only compute with fixed shapes. "
        "--simplify removes them, which can make the model faster."
    ]
