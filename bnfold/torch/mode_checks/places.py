"""Where the watched program is: its stack, and what that says about a model's call."""

import os
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType

from torch import nn

from bnfold.watch.record import Frame, Stack, keep_source

_WATCHER = tuple(f"{__package__}.{name}" for name in ("watcher", "ledger", "places"))
_UNLISTED = ("torch.nn.modules.module", "torch.utils._contextlib", *_WATCHER)
_EXPORTERS = {
    ("torch.jit._trace", "trace"): "torch.jit.trace",
    ("torch.jit._trace", "trace_module"): "torch.jit.trace_module",
    ("torch.export", "export"): "torch.export.export",
    ("torch.onnx", "export"): "torch.onnx.export",
    ("torch.onnx.utils", "export"): "torch.onnx.export",
}
# Under these a model runs to be analysed or to refresh its statistics, or its gradient is computed out of sight.
_MACHINERY = (
    "bnfold.",
    "torch._dynamo.convert_frame.",
    "torch._functorch.",
    "torch.autograd.function.",
    "torch.autograd.functional.",
    "torch.distributed.pipelining.",
    "torch.fx._symbolic_trace.",
    "torch.jit._trace.",
    "torch.optim.swa_utils.update_bn",
)
_ANALYSES = ("bnfold.", "torch.utils.tensorboard.", "tensorboardX.")


@dataclass(eq=False)
class Place:
    stack: Stack
    exporter: str | None
    is_ignored: bool
    codes: list[CodeType]
    """Keeps alive the code objects whose addresses stand for this place."""


class Places:
    """No frame's locals are read: before Python 3.13, that keeps the program's old tensors alive."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[tuple[int, ...], Place] = {}
        self._frames: dict[tuple[int, int], Frame] = {}

    def here(self, exporter: str | None = None) -> Place:
        """`exporter` names one that is about to be called, and so is not on the stack yet."""
        frames = _program_frames()
        key = tuple([number for frame in frames for number in (id(frame.f_code), frame.f_lasti)])
        if key not in self._known:
            stack = tuple(
                self._describe(frame) for frame in frames if _module(frame) not in _UNLISTED
            )
            exporters = [
                name for frame in stack if (name := _EXPORTERS.get((frame.module, frame.function)))
            ]
            exporter = exporters[-1] if exporters else exporter
            ignored = _ANALYSES if exporter else _MACHINERY
            is_ignored = not stack or any(
                f"{frame.module}.{frame.function}".startswith(ignored) for frame in stack
            )
            codes = [frame.f_code for frame in frames]
            self._known[key] = Place(stack, exporter, is_ignored, codes)
        return self._known[key]

    def _describe(self, frame: FrameType) -> Frame:
        code = frame.f_code
        if (key := (id(code), frame.f_lasti)) not in self._frames:
            _, end_line, _, end_column = next(
                islice(code.co_positions(), max(frame.f_lasti, 0) // 2, None)
            )
            path = os.path.abspath(code.co_filename)
            keep_source(self._folder, path)
            line, end = frame.f_lineno or code.co_firstlineno, (end_line, end_column)
            self._frames[key] = Frame(
                path, _module(frame), code.co_qualname, line, end, _is_in_model(frame)
            )
        return self._frames[key]


def is_new_export() -> bool:
    """True once for each call of an exporter, which may run the model several times, and layer by layer."""
    entries = [
        frame
        for frame in _program_frames()
        if (_module(frame), frame.f_code.co_qualname) in _EXPORTERS
    ]
    if not entries:
        return True
    # Mark the frame by a flag that only debuggers read. A reference to it would keep the exporter's tensors alive.
    is_new, entries[-1].f_trace_lines = entries[-1].f_trace_lines, False
    return is_new


def _program_frames() -> list[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module(frame) in _WATCHER:
        frame = frame.f_back
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_in_model(frame: FrameType) -> bool:
    owner = frame.f_globals.get(frame.f_code.co_qualname.partition(".")[0])
    if isinstance(owner, type):
        return issubclass(owner, nn.Module)
    return frame.f_code.co_qualname.endswith(".forward")  # of a class that is defined in a function
