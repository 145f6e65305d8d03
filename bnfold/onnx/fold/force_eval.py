"""Turn training-mode BatchNormalization and Dropout into their inference form: `--force-eval`.

This changes what the model computes. So it comes before the fold, and the fold is verified against
its result. A `Source` opens fresh copies of the user's model, and a `Workspace` edits one. A
`Context` gives the constants of one graph, and an `OnnxNode` wraps a `NodeProto`.
"""

from bnfold.errors import InputError
from bnfold.onnx.files.reading import Source
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.lift.context import Context
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import OnnxNode
from bnfold.options import FoldOptions


def in_eval_form(source: Source, options: FoldOptions) -> Model:
    """A copy with no node in training mode. Raises `InputError` if a BatchNorm cannot convert."""
    work = Workspace(source.open(), options)
    with work.editing() as editor:
        for context, node in work.training_nodes():
            graph = editor.graphs[context.scope]
            if node.kind == "BatchNormalization":
                _check_convertible(context, node)
                del node.proto.output[1:]  # the updated statistics
                graph.set_attributes(node, training_mode=None)  # None removes the attribute
            elif node.input(2):  # a Dropout's training_mode, which is false if left out
                graph.set_input(node, 2, "")
            if context.opset < 7:  # there both operators train unless `is_test` is set
                graph.set_attributes(node, is_test=1)
    return work.finished()


def _check_convertible(context: Context, node: OnnxNode) -> None:
    failure = f"--force-eval cannot convert '{node.name}'"
    mean, variance = (context.optional(node.input(position)) for position in (3, 4))
    # They are None unless constant. Zeros and ones are what a BatchNorm starts with.
    if mean is None or variance is None or (not mean.any() and (variance == 1).all()):
        raise InputError(
            f"{failure}: the file holds no running statistics for it. "
            "Measure them in PyTorch with bnfold.recalibrate, and export again"
        )
    for name in filter(None, node.outputs[1:]):
        if name in context.scope.outputs or context.scope.readers.get(name):
            raise InputError(
                f"{failure}: the model uses its updated statistics '{name}'. "
                "Call model.eval() and export again"
            )
