"""Read how an ONNX Conv, ConvTranspose or pool slides over its input.

The result is the core's `Window`: a stride, a dilation and two explicit pads for each spatial axis.
It is needed to merge neighbouring layers, pads and pools into one Conv. A node whose pads may
differ between runs or runtimes gets None, and is not merged.
"""

from bnfold.core.layer import Window
from bnfold.onnx.lift.context import Context
from bnfold.onnx.model.blame import Malformed
from bnfold.onnx.model.scope import OnnxNode


def as_written(node: OnnxNode, rank: int) -> Window:
    """The strides, dilations and explicit pads, with their defaults."""
    strides = tuple(node.get("strides") or (1,) * rank)
    dilations = tuple(node.get("dilations") or (1,) * rank)
    pads = (0,) * 2 * rank
    if _auto_pad(node) == "NOTSET":
        pads = tuple(node.get("pads") or pads)
    lengths = len(strides), len(dilations), len(pads)
    if lengths != (rank, rank, 2 * rank) or min(*strides, *dilations) < 1:
        raise Malformed("its strides, dilations or pads do not suit its kernel")
    return Window(strides, dilations, pads[:rank], pads[rank:])


def _auto_pad(node: OnnxNode) -> str:
    return str(node.get("auto_pad") or "NOTSET")


def sliding_window(context: Context, node: OnnxNode, kernel: tuple[int, ...]) -> Window | None:
    """The window of a Conv or pool. None if its pads are negative or depend on an unknown size."""
    window = as_written(node, len(kernel))
    if min(window.pads_begin + window.pads_end) < 0:
        return None
    if not _auto_pad(node).startswith("SAME"):
        return window
    # SAME pads so that the output has ceil(size / stride) pixels. A dynamic size is None.
    totals = []
    for axis, size in enumerate(context.exact_sizes(node.inputs[0], len(kernel))):
        stride = window.strides[axis]
        reach = (kernel[axis] - 1) * window.dilations[axis]
        if stride > reach + 2:  # ONNX Runtime then pads by a negative amount, against the spec
            return None
        if size is not None:
            totals.append(max(reach - (size - 1) % stride, 0))
        elif reach and stride > 1:  # the padding then depends on the size
            return None
        else:
            totals.append(reach)
    smaller = tuple(total // 2 for total in totals)
    larger = tuple(total - total // 2 for total in totals)
    if _auto_pad(node) == "SAME_UPPER":
        return window._replace(pads_begin=smaller, pads_end=larger)
    return window._replace(pads_begin=larger, pads_end=smaller)


def transposed_window(node: OnnxNode, kernel: tuple[int, ...]) -> Window | None:
    """The window of a ConvTranspose. None if the runtime works out its pads from sizes."""
    if "output_shape" in node.attributes or _auto_pad(node) not in ("NOTSET", "VALID"):
        return None
    window = as_written(node, len(kernel))
    extra = node.get("output_padding") or [0] * len(kernel)
    if len(extra) != len(kernel) or min(*window.pads_begin, *window.pads_end, *extra) < 0:
        return None
    # A transposed convolution's pads crop its output, so output padding is a negative pad.
    ends = tuple(end - more for end, more in zip(window.pads_end, extra, strict=True))
    return window._replace(pads_end=ends)


def leaves_gaps(node: OnnxNode, kernel: tuple[int, ...]) -> bool:
    """Whether a ConvTranspose's outputs sum different weights from place to place.

    If so, a shift of its input gives no constant shift of its output, and cannot go into the bias.
    """
    sized_by_hand = any(node.get("output_padding", ())) or "output_shape" in node.attributes
    return sized_by_hand or any(size != 1 for size in (*kernel, *node.get("strides", ())))
