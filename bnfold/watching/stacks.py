"""Describe the watched program's call stack, with the source code behind each frame.

`bnfold watch` looks for train/eval mistakes in a running program. It takes a `Stack` at each model
call, `train()`, `eval()` and backward pass. Calls with equal stacks are counted together, and a
finding is reported at one of the stack's lines. The stack also says whose code is running, and
whether an exporter is. The linter's `Source` is a file's text and syntax tree.

No frame's locals are read, because before Python 3.13 that keeps the program's old tensors alive.
"""

import ast
import linecache
import os
import sys
import sysconfig
import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType

from torch import nn

from bnfold.lint.findings import LintError
from bnfold.lint.source import Source

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# These modules only pass a call on, so their frames are left out of a stack.
_PASS_THROUGH = {
    "torch._dynamo.eval_frame",
    "torch.nn.modules.module",
    "torch.utils._contextlib",
    "bnfold.mode_checks.hooks",
    "bnfold.watching.watcher",
}
_EXPORTERS = {
    "torch.export.export",
    "torch.jit._trace.trace",
    "torch.jit._trace.trace_module",
    "torch.onnx.export",
}
# These run a model to draw or check it. Their calls are ignored, even those through an exporter.
_VIEWERS = ("bnfold.", "tensorboardX.", "torch.utils.tensorboard.")
# These run a model to compile it, or take its gradient without a backward pass that we can see.
# Their calls are ignored too, unless an exporter is running, since exporters use them.
_TRANSFORMS = (
    "torch._dynamo.convert_frame.",
    "torch._functorch.",
    "torch.autograd.functional.",
    "torch.distributed.pipelining.",
    "torch.fx._symbolic_trace.",
)


class File:
    """A source file or notebook cell. It is read at once, as people edit a script while it runs."""

    def __init__(self, name: str) -> None:
        linecache.checkcache(name)
        self.text = "".join(linecache.getlines(name))
        self.cell = _cell_number(name)
        self.path = os.path.abspath(name)
        if self.cell is not None:
            self.path = "<notebook>"
        elif name.startswith("<"):
            self.path = name

    @cached_property
    def source(self) -> Source | None:
        """The parsed text, or None if it does not parse."""
        try:
            with warnings.catch_warnings(action="ignore"):  # such as for bad escape sequences
                return Source(self.path, self.text)
        except LintError:
            return None


def _cell_number(name: str) -> int | None:
    """The 3 of `In[3]`, if IPython compiled a cell under this file name."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython and get_ipython()
    label = shell and shell.compile.format_code_name(name)
    return int(label[1].removeprefix("In[").removesuffix("]")) if label else None


@dataclass(frozen=True)
class Frame:
    """A call in progress."""

    file: File
    module: str
    function: str
    line: int
    column: int
    end: tuple[int | None, int | None]  # the line and column at which the call ends
    is_in_module_class: bool  # whether the function is a method of an `nn.Module`

    @cached_property
    def is_user_code(self) -> bool:
        """Whether this is the user's code, and not that of Python or an installed package."""
        path = self.file.path
        if path.startswith("<"):  # no file, as in a notebook, `python -c` or generated code
            return self.module == "__main__"
        is_installed = not _PACKAGE_FOLDERS.isdisjoint(Path(path).parts)
        return not is_installed and not path.startswith(_STANDARD_LIBRARY)

    @cached_property
    def call(self) -> ast.Call | None:
        """The call in the source, or None if there is no source or no written call."""
        for node in ast.walk(self.file.source.tree) if self.file.source else ():
            if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == self.end:
                # A `for` that is resuming a generator may also end where a call in its body ends.
                return node if (node.lineno, node.col_offset) <= (self.line, self.column) else None
        return None

    @property
    def is_forward_or_torch(self) -> bool:
        """Whether this is a `forward` or PyTorch's own code, and so not the user of a model."""
        return self.is_module_method("forward") or self.module.startswith("torch.")

    def is_module_method(self, *names: str) -> bool:
        """Whether the function is a method of an `nn.Module`, with one of these names."""
        return self.is_in_module_class and self.function.rpartition(".")[2] in names

    def has_same_function(self, other: "Frame") -> bool:
        return self.file is other.file and self.function == other.function


class Stack:
    """The calls in progress, the innermost first. Equal stacks are one object."""

    def __init__(self, frames: tuple[Frame, ...], exporter: str | None) -> None:
        self.frames = frames
        self.user_frames = [frame for frame in frames if frame.is_user_code]
        names = [f"{frame.module}.{frame.function}" for frame in frames]
        exporters = [name.replace("._trace", "") for name in names if name in _EXPORTERS]
        self.exporter = exporters[-1] if exporters else exporter  # the outermost one
        ignored = _VIEWERS if self.exporter else _VIEWERS + _TRANSFORMS
        self.is_ignored = not names or any(name.startswith(ignored) for name in names)
        # The watcher sets these, and uses them to judge whether a later train mode is deliberate.
        self.had_deliberate_call = False  # a call from here was meant to run in train mode
        self.once_led_to_training = False  # a `train()` from here was followed by training

    def is_inside(self, *modules: str) -> bool:
        """Whether code of a module with one of these prefixes is running."""
        return any(frame.module.startswith(modules) for frame in self.frames)

    def runs_function_of(self, other: Frame) -> bool:
        """Whether the function of that frame is running in this stack, at any of its lines."""
        return any(frame.has_same_function(other) for frame in self.frames)


class Stacks:
    """Describes the current stack. A training loop repeats a few stacks, so they are cached."""

    def __init__(self) -> None:
        self._files: dict[str, File] = {}
        self._by_frames: dict[tuple[Frame, ...], Stack] = {}
        self._by_address: dict[tuple[tuple[int, int], ...], Stack] = {}
        self._codes: list[CodeType] = []  # kept alive, so that their addresses are not reused

    def current(self, exporter: str | None = None) -> Stack:
        """`exporter` names an export function that is about to start."""
        live = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_globals.get("__name__") not in _PASS_THROUGH:
                live.append(frame)
            frame = frame.f_back
        # Each frame's code object and current instruction identify the stack cheaply.
        address = tuple([(id(frame.f_code), frame.f_lasti) for frame in live])
        if address not in self._by_address:
            self._codes += [frame.f_code for frame in live]
            frames = tuple(map(self._describe, live))
            self._by_address[address] = self._by_frames.setdefault(frames, Stack(frames, exporter))
        return self._by_address[address]

    def _describe(self, frame: FrameType) -> Frame:
        code = frame.f_code
        if code.co_filename not in self._files:
            self._files[code.co_filename] = File(code.co_filename)
        instruction = max(frame.f_lasti, 0) // 2  # `f_lasti` counts bytes, two to an instruction
        _, end_line, column, end_column = next(islice(code.co_positions(), instruction, None))
        owner = frame.f_globals.get(code.co_qualname.partition(".")[0])  # the Net of "Net.forward"
        if isinstance(owner, type):
            is_in_module_class = issubclass(owner, nn.Module)
        else:  # a class that is defined inside a function cannot be looked up
            is_in_module_class = code.co_qualname.endswith(".forward")
        return Frame(
            file=self._files[code.co_filename],
            module=str(frame.f_globals.get("__name__")),
            function=code.co_qualname,
            line=frame.f_lineno or code.co_firstlineno,
            column=column or 0,
            end=(end_line, end_column),
            is_in_module_class=is_in_module_class,
        )
