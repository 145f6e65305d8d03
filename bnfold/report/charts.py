"""The page's charts, each as the address of an inline SVG image."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bnfold.report.text import plain
from bnfold.report.types import TensorError, Timing
from bnfold.report.weights import WeightRange

_BEFORE, _AFTER, _BAD, _INK = "#8c959f", "#0969da", "#cf222e", "#1f2328"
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
    @wraps(draw)
    def as_address(*args: P.args, **kwargs: P.kwargs) -> str:
        image = io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Glyph"
            )  # the browser sets the text, with its own fonts
            axes = draw(*args, **kwargs)
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, borderaxespad=0.2)
            assert isinstance(axes.figure, Figure)
            axes.figure.savefig(
                image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
            )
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
    shown = "".join(letter if letter.isprintable() else "?" for letter in plain(name).plain)
    return shown if len(shown) <= _LABEL_LENGTH else f"…{shown[1 - _LABEL_LENGTH :]}"


def _whole_decades(axes: Axes, values: Sequence[float]) -> tuple[float, float]:
    exponents = np.clip(np.log10([value for value in values if value > 0] or [1e-7]), -60, 60)
    low, high = 10.0 ** np.floor(exponents.min() - 0.1), 10.0 ** np.ceil(exponents.max() + 0.1)
    axes.set_ylim(low, high)
    return low, high


@_chart
def errors(tensors: Sequence[TensorError]) -> Axes:
    axes = _along_depth(
        [tensor.name for tensor in tensors], "compared tensor", "error / largest value"
    )
    axes.yaxis.set_major_formatter("{x:.0e}")
    low, high = _whole_decades(
        axes, [number or 0 for t in tensors for number in (t.error, t.tolerance)]
    )
    edges = np.arange(len(tensors) + 1) + 0.5
    tolerances = np.clip([tensor.tolerance for tensor in tensors], low, high)
    axes.stairs(tolerances, edges, baseline=None, color=_INK, linestyle="--", label="tolerance")
    marks: dict[tuple[str, str, str], list[tuple[int, float]]] = {}
    for place, tensor in enumerate(tensors, 1):
        if tensor.error is None:
            mark, height = ("NaN, or another shape", _BAD, "x"), high
        elif tensor.error > tensor.tolerance:
            mark, height = ("over the tolerance", _BAD, "D"), min(tensor.error, high)
        elif tensor.error == 0:
            mark, height = ("exactly equal", _AFTER, "v"), low
        else:
            mark, height = ("error", _AFTER, "o"), max(tensor.error, low)
        marks.setdefault(mark, []).append((place, height))
    for (label, colour, marker), points in marks.items():
        size = 6 if len(tensors) < 60 else 3
        axes.plot(
            *zip(*points, strict=True),
            marker,
            color=colour,
            label=label,
            markersize=size,
            clip_on=False,
        )
    return axes


@_chart
def latencies(timing: Timing) -> Axes:
    axes = _axes(2.2)
    runs = np.array([*timing.before_runs_ms, *timing.after_runs_ms])
    # A few runs that the system interrupted would squeeze all others into one bar, so they share the last.
    slowest = min(runs.max(), 1.6 * max(timing.before_ms, timing.after_ms))
    bins = np.linspace(0.98 * runs.min(), 1.02 * slowest + 1e-9, 61)
    for label, colour, times, median in (
        ("before", _BEFORE, timing.before_runs_ms, timing.before_ms),
        ("after", _AFTER, timing.after_runs_ms, timing.after_ms),
    ):
        counts, _ = np.histogram(np.minimum(times, bins[-1]), bins)
        axes.stairs(
            counts,
            bins,
            fill=True,
            color=colour,
            alpha=0.6,
            label=f"{label}, median {median:.3g} ms",
        )
        axes.axvline(median, color=colour)
    beyond = " (the last bar holds all slower runs)" if runs.max() > bins[-1] else ""
    axes.set(xlabel=f"milliseconds{beyond}", ylabel="runs")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return axes


@_chart
def weights(ranges: Sequence[WeightRange]) -> Axes:
    axes = _along_depth(
        [each.layer for each in ranges], "rescaled layer", "a channel's largest |weight|"
    )
    sides = (
        ("before", _BEFORE, [each.before for each in ranges]),
        ("after", _AFTER, [each.after for each in ranges]),
    )
    spans = [span for _, _, side in sides for span in side]
    floor = (
        min(span.median for span in spans) / 100
    )  # dead channels would stretch the axis over twenty decades
    _whole_decades(axes, [max(number, floor) for span in spans for number in span])
    width = float(np.clip(130 / len(ranges), 0.5, 5))
    for offset, (label, colour, side) in zip((-0.18, 0.18), sides, strict=True):
        places = np.arange(1, len(ranges) + 1) + offset
        smallest, median, largest = np.transpose(side)
        axes.vlines(places, smallest, largest, color=colour, linewidth=width, alpha=0.55)
        axes.plot(places, median, "o", color=colour, markersize=1.5 + width, label=label)
    return axes
