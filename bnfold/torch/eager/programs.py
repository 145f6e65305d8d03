"""Write a module's recorded forward as a program, with some of its operators replaced.

The record of one call is the whole truth only for a module that `blocks/uses.py` found to be
straight: it runs the same operators on any input, and does nothing else.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from bnfold.core.graph import Value
from bnfold.torch.blocks.uses import Uses
from bnfold.torch.forwards import FORMATS, OPERATORS, ForwardSpec
from bnfold.torch.lift import layers
from bnfold.torch.model.private import OpOverload
from bnfold.torch.model.tensors import is_inside, paths_around
from bnfold.torch.trace.calls import Call, Constant, Frame, rank
from bnfold.torch.trace.record import Recording

Action = Callable[["Writer"], None]
"""Writes the steps that take a call's place."""

CALLS_DIFFER = "their block does not do the same on every call"
_OUTSIDE = "their block uses a tensor or a module that it neither holds nor is given"


class NotExpressible(Exception):
    """A forward method does something that a program cannot. The message says what."""


def skip(_writer: "Writer") -> None:
    """The action for a call that another call's action covers."""


def adds_nothing(call: Call) -> bool:
    """Whether the call is `x += 0`, as in a sum that starts from 0. Programs leave it out."""
    return call.name == "add" and call.writes and call.args[1:] == (0,) and "out" not in call.named


class Programs:
    """Writes programs for the modules of one recording."""

    def __init__(self, recording: Recording, uses: Uses) -> None:
        self.recording = recording
        self.uses = uses
        hooked = recording.hooked - {""}
        self._holding_hooks = {outer for path in hooked for outer in paths_around(path)}

    def write(self, host: str, actions: Mapping[Call, Action]) -> ForwardSpec:
        """The forward of the module at `host`, with `actions` in place of their calls.

        Raises:
            NotExpressible: if no program does all that the module does.
        """
        if host in self._holding_hooks:
            raise NotExpressible("their block has a hook")
        frames = self.recording.trace.frames[host]
        first, *others = (Writer(self, frame, actions).write() for frame in frames)
        if any(other["steps"] != first["steps"] for other in others):
            raise NotExpressible(CALLS_DIFFER)
        ranks = {program.get("rank") for program in (first, *others)}
        if len(ranks) > 1:
            raise NotExpressible("their block is called with different numbers of axes")
        return first

    def can_write(self, host: str, actions: Mapping[Call, Action]) -> bool:
        try:
            self.write(host, actions)
        except NotExpressible:
            return False
        return True

    def check_replaceable(self, path: str) -> None:
        """Raise `NotExpressible` unless a program may take over this module's forward."""
        module = self.recording.modules[path]
        is_patched = "forward" in vars(module) or isinstance(module, torch.fx.GraphModule)
        if is_patched or self.uses.needs_class(path):
            raise NotExpressible("their block has other methods, or code tests its class")
        if not self.uses.has_one_path(path):
            raise NotExpressible("their block's code may do something else on another input")


class Writer:
    """Writes the program for one call of a module."""

    def __init__(self, programs: Programs, frame: Frame, actions: Mapping[Call, Action]) -> None:
        if frame.path is None or not _is_plain_call(frame):
            raise NotExpressible("their block does not take tensors and return one tensor")
        if len(set(frame.inputs)) < len(frame.inputs):  # nothing says which argument is read where
            raise NotExpressible("their block was given the same tensor twice")
        self._programs = programs
        self._modules = programs.recording.modules
        self._frame = frame
        self._host = frame.path
        self._actions = actions
        self._steps: list[dict[str, Any]] = []
        self._opened: list[Frame] = []
        self.places: dict[Value, int] = {value: n for n, value in enumerate(frame.inputs)}
        """The number by which the program knows each value."""

    def write(self) -> ForwardSpec:
        signature = inspect.signature(type(self._modules[self._host]).forward)
        parameters = list(signature.parameters.values())[1:]
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        by_position: dict[int | str, str] = dict(enumerate(names))
        given = [by_position.get(key, key) for key in self._frame.arguments]
        if len(names) < len(parameters) or given != names:
            raise NotExpressible("their block has optional, starred or keyword-only arguments")
        self._open(self._frame)
        program = {"steps": self._steps, "result": self.place(self._frame.outputs[0])["value"]}

        # BatchNorm1d takes two or three axes. A Linear has the same channels only with two.
        norms = [call for call in self._frame.calls() if call in self._actions and call.constants]
        norms = [call for call in norms if not layers.layer_operands(call)]
        if any(rank(call.outputs[0].shape) < 4 for call in norms):
            program["rank"] = rank(self._frame.inputs[0].shape)
        return program

    def place(self, value: Value) -> dict[str, int]:
        """The operand that stands for a value."""
        if value not in self.places:
            raise NotExpressible(_OUTSIDE)
        return {"value": self.places[value]}

    def add(self, result: Value, **step: Any) -> None:
        """Append a step."""
        self.places[result] = len(self._frame.inputs) + len(self._steps)
        self._steps.append(step)

    def relative(self, path: str) -> str:
        """A path from the root, as one from the module that runs the program."""
        if not is_inside(path, self._host):
            raise NotExpressible(_OUTSIDE)
        return path.removeprefix(self._host).lstrip(".")

    def step_for(self, call: Call) -> dict[str, Any]:
        """The step that runs a recorded operator as it is."""
        name = call.func.overloadpacket.__name__ if isinstance(call.func, OpOverload) else ""
        if name not in OPERATORS or "::" in call.name or call.is_hidden or len(call.outputs) > 1:
            raise NotExpressible(f"their block also runs {call.name}, which a merged block cannot")
        if call.writes and not isinstance(call.args[0], Value):
            raise NotExpressible("their block writes to a stored tensor")
        for constant in call.constants:
            is_bias = constant is call.named.get("bias")
            if not is_bias and any(slot.is_placeholder for slot in constant.slots):
                raise NotExpressible("their block reads the bias of a layer that has none")
        kwargs = {key: self._encode(item) for key, item in call.kwargs.items()}
        return {"op": name, "args": self._encode(call.args), "kwargs": kwargs}

    def _open(self, frame: Frame) -> None:
        """Write the steps of a module's call into the program."""
        if frame.path is None or not is_inside(frame.path, self._host):
            raise NotExpressible(_OUTSIDE)
        if frame.reads_values:
            raise NotExpressible("their block looks at a tensor's value")
        self._programs.check_replaceable(frame.path)
        self._opened.append(frame)
        for item in frame.items:
            if isinstance(item, Call):
                self._write_operator(item)
            elif any(call in self._actions for call in item.calls()):
                self._open(item)
            else:
                self._write_submodule(item)

    def _write_operator(self, call: Call) -> None:
        if call in self._actions:
            self._actions[call](self)
        elif adds_nothing(call):
            self.places[call.outputs[0]] = self.place(call.args[0])["value"]
        else:
            self.add(call.outputs[0], **self.step_for(call))

    def _write_submodule(self, frame: Frame) -> None:
        path = frame.path or ""
        is_positional = all(isinstance(key, int) for key in frame.arguments)
        if not _is_plain_call(frame) or not is_positional or path == self._host:
            raise NotExpressible(f"their block calls '{path}' with more than tensors")
        module = self._modules[path]
        is_idle = not frame.items and frame.inputs == frame.outputs
        if is_idle and self._programs.uses.has_one_path(path):
            return  # such as an Identity
        # A module that others hold too has its path from the first of them.
        inside = self._modules[self._host].named_modules(prefix=self._host)
        if not is_inside(path, self._host):
            path = next((other for other, held in inside if held is module), path)
        args = [self.place(value) for value in frame.inputs]
        self.add(frame.outputs[0], call=self.relative(path), args=args)

    def _encode(self, item: Any) -> Any:
        if isinstance(item, Value):
            return self.place(item)
        if isinstance(item, Constant) and item.is_stable:
            if item.slot is not None:
                return {"tensor": self.relative(item.slot.name)}
            if item.call is not None and item.call.frame in self._opened:
                computed = Value("constant")
                self.add(computed, **self.step_for(item.call))
                return self.place(computed)
        if isinstance(item, list | tuple):
            return [self._encode(part) for part in item]
        if isinstance(item, torch.memory_format):
            return {"format": next(name for name, layout in FORMATS.items() if layout == item)}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        raise NotExpressible("their block gives an operator an argument that cannot be stored")


def _is_plain_call(frame: Frame) -> bool:
    """Whether a module was given activations alone, and returned one."""
    takes_tensors = all(argument is Tensor for argument in frame.arguments.values())
    takes_activations = takes_tensors and len(frame.inputs) == len(frame.arguments) > 0
    return takes_activations and frame.returns_tensor and len(frame.outputs) == 1
