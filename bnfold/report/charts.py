"""Draw the three charts of the web page: the errors, the latencies and the weight ranges.

Each public function returns a `data:` address that holds an SVG image, so that the page needs no
other file. A `TensorError` is how much one tensor differs between the two models, as a share of its
largest value. A `WeightRange` has the narrowest, median and widest channel of one layer's weight.
"""

import base64
import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bnfold.report.terminal import plain
from bnfold.report.types import TensorError, Timing
from bnfold.report.weights import WeightRange

_BEFORE = "#8c959f"
_AFTER = "#0969da"
_BAD = "#cf222e"
_DRIFT = "#bf8700"
_INK = "#1f2328"
_NAMED_TICKS = 12
_LABEL_LENGTH = 22
_STYLE = {
    "text.parse_math": False,  # a layer may be called $x^$
    "svg.fonttype": "none",
    "svg.hashsalt": "bnfold",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#eaeef2",
    "legend.frameon": False,
}

P = ParamSpec("P")


def _chart(draw: Callable[P, Axes]) -> Callable[P, str]:
    """Turn a function that draws on new axes into one that returns an image's address."""

    @wraps(draw)
    def as_address(*args: P.args, **kwargs: P.kwargs) -> str:
        image = io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser has its own fonts
            axes = draw(*args, **kwargs)
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, borderaxespad=0.2)
            assert isinstance(axes.figure, Figure)
            no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            axes.figure.savefig(image, format="svg", metadata=no_metadata)
        return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"

    return as_address


def _axes(height: float) -> Axes:
    return Figure((9.6, height), layout="constrained").subplots()


def _along_depth(names: Sequence[str], what: str, measure: str) -> Axes:
    """Items 1, 2, ... from left to right, on a logarithmic scale."""
    is_named = len(names) <= _NAMED_TICKS
    axes = _axes(3.3 if is_named else 2.9)
    axes.set(yscale="log", ylabel=measure, xlim=(0.5 - len(names) / 100, len(names) * 1.01 + 0.5))
    axes.yaxis.set_major_formatter("{x:g}")  # the default writes math text
    axes.minorticks_off()
    if is_named:
        axes.set_xticks(
            range(1, len(names) + 1),
            map(_label, names),
            rotation=20,
            ha="right",
            rotation_mode="anchor",
        )
    else:
        axes.set_xlabel(f"{what}, in running order")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return axes


def _label(name: str) -> str:
    # XML allows fewer characters than a terminal does.
    shown = "".join(letter if letter.isprintable() else "?" for letter in plain(name))
    if len(shown) <= _LABEL_LENGTH:
        return shown
    return f"…{shown[1 - _LABEL_LENGTH :]}"


def _whole_decades(axes: Axes, values: Sequence[float]) -> tuple[float, float]:
    """Set the vertical limits to the powers of ten around the values, and return them."""
    positive = [value for value in values if value > 0] or [1e-7]
    exponents = np.clip(np.log10(positive), -60, 60)
    low = 10.0 ** np.floor(exponents.min() - 0.1)
    high = 10.0 ** np.ceil(exponents.max() + 0.1)
    axes.set_ylim(low, high)
    return low, high


@_chart
def errors(tensors: Sequence[TensorError], passed: bool = False) -> Axes:
    """Draw each tensor's error under its tolerance. If the models `passed`, no mark is red."""
    names = [tensor.name for tensor in tensors]
    axes = _along_depth(names, "compared tensor", "error / largest value")
    axes.yaxis.set_major_formatter("{x:.0e}")
    tolerances = [tensor.tolerance for tensor in tensors]
    numbers = [*tolerances, *(tensor.error or 0 for tensor in tensors)]
    floor = np.median(tolerances) * 1e-6  # a dead channel would stretch the axis far below that
    low, high = _whole_decades(axes, [number for number in numbers if number >= floor])
    edges = np.arange(len(tensors) + 1) + 0.5
    steps = np.clip(tolerances, low, high)
    axes.stairs(steps, edges, baseline=None, color=_INK, linestyle="--", label="tolerance")

    places_by_mark = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places_by_mark[_mark(tensor, passed)].append(place)
    heights = [high if tensor.error is None else tensor.error for tensor in tensors]
    size = 6 if len(tensors) < 60 else 3
    for (label, colour, marker), places in places_by_mark.items():
        x = np.add(places, 1)
        y = np.clip(np.take(heights, places), low, high)
        axes.plot(x, y, marker, color=colour, label=label, markersize=size, clip_on=False)
    return axes


def _mark(tensor: TensorError, passed: bool) -> tuple[str, str, str]:
    """The label, colour and marker of a tensor's error."""
    if tensor.error is None:
        return "NaN, or another shape", _DRIFT if passed else _BAD, "x"
    if tensor.error > tensor.tolerance and passed:
        return "drift of the whole run", _DRIFT, "D"
    if tensor.error > tensor.tolerance:
        return "over the tolerance", _BAD, "D"
    if tensor.error == 0:
        return "exactly equal", _AFTER, "v"
    return "error", _AFTER, "o"


@_chart
def latencies(timing: Timing) -> Axes:
    """Draw a histogram of each model's run times."""
    axes = _axes(2.2)
    runs = np.array([*timing.before_runs_ms, *timing.after_runs_ms])
    # A few interrupted runs would squeeze all others into one bar, so they share the last.
    slowest = min(runs.max(), 1.6 * max(timing.before_ms, timing.after_ms))
    bins = np.linspace(0.98 * runs.min(), 1.02 * slowest + 1e-9, 61)
    for label, colour, times, median in (
        ("before", _BEFORE, timing.before_runs_ms, timing.before_ms),
        ("after", _AFTER, timing.after_runs_ms, timing.after_ms),
    ):
        counts, _ = np.histogram(np.minimum(times, bins[-1]), bins)
        legend = f"{label}, median {median:.3g} ms"
        axes.stairs(counts, bins, fill=True, color=colour, alpha=0.6, label=legend)
        axes.axvline(median, color=colour)
    beyond = " (the last bar holds all slower runs)" if runs.max() > bins[-1] else ""
    axes.set(xlabel=f"milliseconds{beyond}", ylabel="runs")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return axes


@_chart
def weights(ranges: Sequence[WeightRange]) -> Axes:
    """Draw a bar from each layer's narrowest channel to its widest, with a dot at the median."""
    names = [each.layer for each in ranges]
    axes = _along_depth(names, "rescaled layer", "a channel's largest |weight|")
    sides = (
        ("before", _BEFORE, [each.before for each in ranges]),
        ("after", _AFTER, [each.after for each in ranges]),
    )
    spans = [span for _, _, side in sides for span in side]
    # Dead channels would stretch the axis over twenty decades.
    floor = min(span.median for span in spans) / 100
    _whole_decades(axes, [max(number, floor) for span in spans for number in span])
    width = float(np.clip(130 / len(ranges), 0.5, 5))
    for offset, (label, colour, side) in zip((-0.18, 0.18), sides, strict=True):
        places = np.arange(1, len(ranges) + 1) + offset
        smallest, median, largest = np.transpose(side)
        axes.vlines(places, smallest, largest, color=colour, linewidth=width, alpha=0.55)
        axes.plot(places, median, "o", color=colour, markersize=1.5 + width, label=label)
    return axes
