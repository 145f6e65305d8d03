"""Read the sums over a graph's edges, as in a graph neural network.

Rows are picked by index, weighted, and added up in rows of zeros. A scale for each channel passes
all of that. A shift does not, since nodes differ in how many edges they have.
"""

from bnfold.core.graph import Value
from bnfold.core.ops import Op, Pass, ShapeOnly
from bnfold.core.reasons import Reason
from bnfold.torch.model.tensors import precision_of
from bnfold.torch.trace.calls import Call, Trace, rank

_SUMMED = {"scatter_add": "src", "index_add": "source"}
_ZEROS = ("zeros", "zeros_like", "new_zeros")

Reading = tuple[Op, list[Value]]


def read_edges(trace: Trace) -> dict[Call, Reading]:
    """Pins the weights of the edges, which the graph then does not show as an input."""
    found: dict[Call, Reading] = {}
    for call in trace.calls:
        if call.is_hidden or "out" in call.named or not call.outputs:
            continue
        if call.name == "expand_as" and not trace.facts[call.outputs[0]].dtype.is_floating_point:
            found[call] = ShapeOnly(), call.inputs
        elif _picks_rows(call) and _is_like_result(call.named["self"], call, trace):
            source = call.named["self"]
            found[call] = Pass(mixes=(-rank(source.shape),)), [source]
        elif _sums_rows(call, trace):
            source = call.named[_SUMMED[call.name]]
            if not _is_like_result(source, call, trace):
                continue
            found[call] = Pass(mixes=(-rank(source.shape),), stops_shift=Reason.NO_RULE), [source]
            neighbours = trace.facts[source].maker, *trace.facts[call.outputs[0]].readers
            for step in filter(None, neighbours):
                reading = _weighting(step, trace)
                if reading:
                    found[step] = reading
    return found


def _is_along_rows(call: Call) -> bool:
    return call.is_fixed("dim") and call.named["dim"] in (0, -rank(call.outputs[0].shape))


def _picks_rows(call: Call) -> bool:
    if call.name == "index":
        indices = call.named["indices"]
        return len(indices) == 1 and indices[0] is not None and rank(indices[0].shape) == 1
    return call.name == "index_select" and _is_along_rows(call)


def _sums_rows(call: Call, trace: Trace) -> bool:
    start = call.named.get("self")
    if call.name not in _SUMMED or not isinstance(start, Value):
        return False
    maker = trace.facts[start].maker
    return maker is not None and maker.name in _ZEROS and not start.pinned and _is_along_rows(call)


def _is_like_result(source: object, call: Call, trace: Trace) -> bool:
    """Whether it is an activation with the result's float type, and its sizes after the first."""
    result = call.outputs[0]
    if (
        not isinstance(source, Value)
        or rank(source.shape) < 2
        or precision_of(trace.facts[result].dtype) is None
    ):
        return False
    has_sizes = (source.shape or ())[1:] == (result.shape or ())[1:]
    return has_sizes and trace.facts[source].dtype == trace.facts[result].dtype


def _weighting(call: Call, trace: Trace) -> Reading | None:
    """Reads `weights * messages` and `total / count`."""
    if (
        call.name not in ("mul", "div")
        or len(call.inputs) != 2
        or call.is_hidden
        or call.named.get("rounding_mode")
    ):
        return None
    orders = [call.inputs, call.inputs[::-1]] if call.name == "mul" else [call.inputs]
    for rows, weights in orders:
        if _is_like_result(rows, call, trace) and weights.size_on(-1) == 1 != rows.size_on(-1):
            weights.pinned = weights.pinned or Reason.NONLINEAR
            return Pass(stops_shift=Reason.NO_RULE), [rows]
    return None
