"""What a merge must be like for one PyTorch layer to stand for it, in a module or a graph."""

from typing import Any

from bnfold.core.graph import Node
from bnfold.core.layer import Layer
from bnfold.core.plan import Merge, NotMerged
from bnfold.torch.trace.calls import Activation, Call


def calls_of(nodes: list[Node]) -> list[Call]:
    return [call for node in nodes for call in node.source]


def check_padding(layer: Layer) -> None:
    """Raise `NotMerged` unless a PyTorch layer can pad as this one does."""
    window = layer.window
    assert window is not None
    extras = [begin - end for begin, end in zip(window.pads_begin, window.pads_end, strict=True)]
    for extra, stride in zip(extras, window.strides, strict=True):
        is_output_padding = layer.inputs_first and 0 < extra < stride
        if extra and not is_output_padding:
            raise NotMerged("one layer would need uneven padding")


def check_own_writes(merge: Merge) -> None:
    """Raise `NotMerged` if an operator that goes writes to memory that outlives the merge."""
    calls = calls_of(merge.replaced)
    own = {call.outputs[0].memory for call in calls if not call.writes}
    # A slice is a view of its input.
    own -= {value.memory for value in merge.inputs if isinstance(value, Activation)}
    if any(call.writes and call.outputs[0].memory not in own for call in calls):
        raise NotMerged("they write in place to a tensor that is not their own")


def check_writable(merge: Merge) -> None:
    """Raise `NotMerged` unless one layer of a module can take the place of the merged operators."""
    if not merge.is_one_layer:
        raise NotMerged("they would need more than one new layer")
    assert isinstance(merge.layer.op, Layer)
    check_padding(merge.layer.op)
    check_own_writes(merge)
    calls = calls_of(merge.replaced)
    for value in merge.remainder.inputs[1:] if merge.remainder else []:
        if not isinstance(value, Activation):
            raise NotMerged("a constant is added with them")
        if any(value.time < time <= calls[-1].time for time in value.memory.writes):
            raise NotMerged("another operand of their sum is overwritten before the sum ends")


def layer_spec(layer: Layer) -> dict[str, Any]:
    """The arguments of the module that computes a merged layer."""
    window = layer.window
    assert window is not None
    spec = {"inputs": layer.in_channels, "outputs": layer.out_channels, "bias": layer.has_bias}
    if not window.strides:
        return {"type": "linear", **spec}
    convolution = {
        "kernel": list(layer.weight_shape[2:]),
        "stride": list(window.strides),
        "padding": list(window.pads_begin),
        "dilation": list(window.dilations),
        "groups": layer.groups,
    }
    if not layer.inputs_first:
        return {"type": "conv", **spec, **convolution}
    extras = [begin - end for begin, end in zip(window.pads_begin, window.pads_end, strict=True)]
    return {"type": "conv_transpose", **spec, **convolution, "output_padding": extras}
