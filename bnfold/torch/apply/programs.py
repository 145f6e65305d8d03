"""Write a module's recorded forward as a program, with some of its operators replaced.

A program is used only where it must be the whole truth: the module's own code looked at no size and no value,
took tensors alone, kept none, and did the same on every call.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from bnfold.core.graph import Value
from bnfold.core.reasons import Reason
from bnfold.torch.forwards import FORMATS, OPERATORS, Program
from bnfold.torch.model.private import REGISTRIES, OpOverload
from bnfold.torch.model.tensors import tensors_in
from bnfold.torch.trace.calls import Call, Constant, Frame
from bnfold.torch.trace.record import Recorder

Action = Callable[["Writer"], None]
"""Writes the steps that take a call's place."""
CALLS_DIFFER = "their block does not do the same on every call"
KEEPS_CLASS = "their block needs its own class: it sets an attribute, or has another method or a patched forward in use"
READS_SIZES = "their block looks at a tensor's size"
_HANDS_OUT = "their block may store a tensor or hand one out"
_OUTSIDE = "their block uses a tensor or a module that it neither holds nor is given"


class NotExpressible(Exception):
    """The forward method does something that a program cannot. The message is a clause for the report."""


def skip(_writer: "Writer") -> None:
    """Writes nothing. For a call that is covered by another call's action."""


def adds_nothing(call: Call) -> bool:
    """Whether the call is `x += 0`, as in a sum that starts from a plain 0. Programs leave it out."""
    return call.name == "add" and call.writes and call.args[1:] == (0,) and "out" not in call.named


def is_inside(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(f"{ancestor}.")


def program_for(recorder: Recorder, host: str, actions: Mapping[Call, Action]) -> Program | None:
    try:
        return write_program(recorder, host, actions)
    except NotExpressible:
        return None


def write_program(recorder: Recorder, host: str, actions: Mapping[Call, Action]) -> Program:
    """The forward of the module at `host`, with `actions` in place of their calls. Raises `NotExpressible`."""
    _check_host(recorder, host)
    first, *others = (
        Writer(recorder, frame, actions).write() for frame in recorder.trace.frames[host]
    )
    if any(other != first for other in others):
        raise NotExpressible(CALLS_DIFFER)
    return first


def _check_host(recorder: Recorder, host: str) -> None:
    if any(path and is_inside(path, host) for path in recorder.hooked):
        raise NotExpressible("their block has a hook")
    if not host and any(
        map(recorder.takes_arguments, recorder.methods)
    ):  # they may use what a new forward drops
        raise NotExpressible("the model has other methods, which may use the branches")
    if host in recorder.patched:
        raise NotExpressible(KEEPS_CLASS)


class Writer:
    def __init__(self, recorder: Recorder, frame: Frame, actions: Mapping[Call, Action]) -> None:
        if not frame.inputs or frame.output is None or frame.path is None:
            raise NotExpressible(
                "their block does not take tensors by position and return one tensor"
            )
        if len(set(frame.inputs)) < len(frame.inputs):  # nothing says which argument was read where
            raise NotExpressible("their block was given the same tensor twice")
        self.recorder, self.frame, self.host, self.actions = recorder, frame, frame.path, actions
        self.places = {value: place for place, value in enumerate(frame.inputs)}
        self.steps: list[dict[str, Any]] = []
        self._inputs = len(frame.inputs)
        self._opened: list[Frame] = []
        self._size_free = True

    def write(self) -> Program:
        parameters = list(
            inspect.signature(type(self.recorder.modules[self.host]).forward).parameters.values()
        )[1:]
        if len(parameters) != self._inputs or any(
            p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters
        ):
            raise NotExpressible(
                "their block's forward has optional, starred or keyword-only arguments"
            )
        self._open(self.frame)
        result = self.place(self.frame.output)
        self._check_nothing_leaks()
        if not self._size_free and any(
            frame.reads_sizes and not self._is_stock(frame) for frame in self._opened
        ):
            raise NotExpressible(READS_SIZES)
        return {"steps": self.steps, "result": result["value"]}

    def place(self, value: Value | None) -> dict[str, int]:
        if value not in self.places:
            raise NotExpressible(_OUTSIDE)
        return {"value": self.places[value]}

    def add(self, result: Value, **step: Any) -> None:
        self.places[result] = self._inputs + len(self.steps)
        self.steps.append(step)

    def _open(self, frame: Frame) -> None:
        if frame.reads_values:
            raise NotExpressible("their block looks at a tensor's value")
        if frame.path is None or not is_inside(frame.path, self.host):
            raise NotExpressible(_OUTSIDE)
        if frame.is_partial and not self._is_stock(frame):
            raise NotExpressible(
                "their block has code that may do more on another input, such as a slice or a cast"
            )
        self._opened.append(frame)
        for item in frame.items:
            if isinstance(item, Call):
                self._operator(item)
                continue
            calls = list(item.calls())
            if any(call in self.actions for call in calls):
                self._size_free = False
                self._open(item)
            elif (
                calls
                or item.inputs != [item.output]
                or item.reads_sizes
                or not self._is_stock(item)
            ):
                self._submodule(item)

    def _operator(self, call: Call) -> None:
        if call in self.actions:
            self.actions[call](self)
        elif adds_nothing(call):
            self._size_free = False
            self.places[call.outputs[0]] = self.place(call.args[0])["value"]
        else:
            step = self.step_for(call)
            self.add(call.outputs[0], **step)

    def step_for(self, call: Call) -> dict[str, Any]:
        name = call.func.overloadpacket.__name__ if isinstance(call.func, OpOverload) else ""
        if name not in OPERATORS or "::" in call.name or call.is_hidden or len(call.outputs) > 1:
            raise NotExpressible(f"their block also runs {call.name}, which a merged block cannot")
        if call.writes and not isinstance(call.args[0], Value):
            raise NotExpressible("their block writes to a stored tensor")
        self._size_free = False
        bias = call.named.get("bias")
        if any(
            slot.is_placeholder and part is not bias
            for part in call.constants
            for slot in part.slots
        ):
            raise NotExpressible("their block reads the bias of a layer that has none")
        kwargs = {key: self._encode(item) for key, item in call.kwargs.items()}
        return {"op": name, "args": self._encode(call.args), "kwargs": kwargs}

    def _submodule(self, frame: Frame) -> None:
        if (
            frame.inputs is None
            or frame.output is None
            or frame.path is None
            or frame.path == self.host
        ):
            raise NotExpressible(
                f"their block calls '{frame.path}' with more than tensors in and one tensor out"
            )
        self._size_free = False
        args = [self.place(value) for value in frame.inputs]
        if self._is_relu_of_copy(frame, args):
            args = self.steps.pop()["args"]
            self.add(frame.output, op="relu", args=args)
        else:
            self.add(
                frame.output,
                call=self.relative(self.recorder.place_in(self.host, frame.path)),
                args=args,
            )

    def _is_relu_of_copy(self, frame: Frame, args: list[dict[str, int]]) -> bool:
        """Whether the last step copied a tensor only for an in-place ReLU to overwrite. A plain ReLU does both."""
        module = self.recorder.modules[frame.path or ""]
        if type(module) is not nn.ReLU or not module.inplace or not self.steps or not frame.inputs:
            return False
        last = self.steps[-1]
        is_copy = last.get("op") == "clone" and not last.get("kwargs")
        is_private = len(self.recorder.trace.facts[frame.inputs[0]].readers) == 1
        return is_copy and is_private and args == [{"value": self._inputs + len(self.steps) - 1}]

    def _encode(self, item: Any) -> Any:
        if isinstance(item, Value):
            return self.place(item)
        if isinstance(item, Constant) and item.slot is not None and not item.slot.is_volatile:
            return {"tensor": self.relative(item.slot.name)}
        if (
            isinstance(item, Constant)
            and item.call is not None
            and item.is_stable
            and item.call.frame in self._opened
        ):
            computed = Value("constant")
            self.add(computed, **self.step_for(item.call))
            return self.place(computed)
        if isinstance(item, list | tuple):
            return [self._encode(part) for part in item]
        if isinstance(item, torch.memory_format):
            return {"format": next(name for name, layout in FORMATS.items() if layout == item)}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        raise NotExpressible(
            "their block passes an operator something that a merged block cannot store"
        )

    def relative(self, path: str) -> str:
        if not is_inside(path, self.host):
            raise NotExpressible(_OUTSIDE)
        return path.removeprefix(f"{self.host}.") if self.host else path

    def _is_stock(self, frame: Frame) -> bool:
        return type(self.recorder.modules[frame.path or ""]).forward.__module__.startswith(
            "torch.nn."
        )

    def _check_nothing_leaks(self) -> None:
        """Raises if the old forward may have stored a tensor or passed it out, which a program would not do."""
        facts, inside = self.recorder.trace.facts, set(self.frame.calls())
        for value in self.places:
            if (
                value is self.frame.output
                or value in (self.frame.inputs or ())
                or value not in facts
            ):
                is_kept = value.pinned is Reason.ESCAPES and facts[value].memory.is_external
                may_be_kept = is_kept and not all(map(self._is_stock, self._opened))
                if may_be_kept or (value.pinned and any(map(self._holds_tensors, self._opened))):
                    raise NotExpressible(_HANDS_OUT)
            elif value.pinned or not inside.issuperset(facts[value].readers):
                raise NotExpressible(_HANDS_OUT)

    def _holds_tensors(self, frame: Frame) -> bool:
        attributes = vars(self.recorder.modules[frame.path or ""])
        return bool(
            tensors_in([item for name, item in attributes.items() if name not in REGISTRIES])
        )
