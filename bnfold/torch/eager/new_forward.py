"""Write a new `forward` for a module: its recorded operators, with some of them replaced.

A `Frame` is one recorded call of a module, and a `Call` one operator in it. For a norm that holds
an activation, the `Replacements` say that the norm's call gives way to its input:

    recorded:  y = batch_norm(x, ...); z = self.act(y)
    written:   {"steps": [{"call": "act", "args": [{"value": 0}]}], "result": 1}

That is a `ForwardSpec`, from which `forwards.py` generates the method. A submodule stays one step,
unless it holds a replaced call: then its steps are written out too. A record shows all that a
module does only if its code has one path, so `Uses`, which has explored that code, is asked first.
A `Value` is a tensor between operators, and a `Constant` a stored tensor or one computed from such.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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

CALLS_DIFFER = "their block does not do the same on every call"
_OUTSIDE = "their block uses a tensor or a module that it neither holds nor is given"


class NotExpressible(Exception):
    """A module does something that a generated forward cannot. The message says what.

    It follows "not merged, since" in a note on a block's branches, and so speaks of "their block".
    """


@dataclass
class Step:
    """One call of a module, by its path, or of an aten operator. With neither, it gives `args[0]`.

    An argument is a `Value`, a `Constant`, plain data, or `{"tensor": path}` for a new parameter.
    """

    result: Value
    args: Sequence[Any]
    module: str = ""
    op: str = ""
    kwargs: Mapping[str, Any] = field(default_factory=dict)


Replacements = dict[Call, list[Step]]
"""The steps that run in place of some recorded calls."""


def replacing(calls: list[Call], module: str = "", op: str = "", **kwargs: Any) -> Replacements:
    """Put one step in place of a norm's calls. With no `module` or `op`, it passes the input on."""
    norm_input = calls[0].inputs[0]
    step = Step(result=calls[-1].outputs[0], args=[norm_input], module=module, op=op, kwargs=kwargs)
    return {call: [] for call in calls[:-1]} | {calls[-1]: [step]}


def with_bias(call: Call, path: str) -> list[Step]:
    """A layer's operator, with the new parameter at `path` as its bias."""
    step = _step_for(call, call.outputs[0])
    bias = {"tensor": path}
    if "bias" in call.named:  # a convolution or `linear`, where it is the third argument
        return [replace(step, args=[*step.args[:2], bias, *step.args[3:]])]
    return [step, Step(step.result, [step.result, bias], op="add")]


def adds_nothing(call: Call) -> bool:
    """Whether the call is `x += 0`, as in a sum that starts from 0. A new forward leaves it out."""
    adds_in_place = call.name == "add" and call.is_in_place and "out" not in call.named
    return adds_in_place and call.args[1:] == (0,)


def _step_for(call: Call, result: Value) -> Step:
    """The step that runs a recorded operator as it is."""
    name = call.func.overloadpacket.__name__ if isinstance(call.func, OpOverload) else ""
    is_ordinary = not call.is_custom_operator and not call.is_outside_python
    if name not in OPERATORS or not is_ordinary or len(call.outputs) > 1:
        raise NotExpressible(f"their block also runs {call.name}, which a merged block cannot")
    if call.is_in_place and not isinstance(call.args[0], Value):
        raise NotExpressible("their block writes to a stored tensor")
    for constant in call.constants:  # the recorded copy has a dummy bias where a layer has none
        is_bias = constant is call.named.get("bias")
        if not is_bias and any(slot.is_dummy_bias for slot in constant.slots):
            raise NotExpressible("their block reads the bias of a layer that has none")
    return Step(result, call.args, op=name, kwargs=call.kwargs)


class ForwardWriter:
    """Writes new forwards for the modules of one recording."""

    def __init__(self, recording: Recording, uses: Uses) -> None:
        self.recording = recording
        self.uses = uses
        hooked = recording.hooked - {""}
        self._holding_hooks = {outer for path in hooked for outer in paths_around(path)}

    def write(self, path: str, replacements: Replacements) -> ForwardSpec:
        """The new forward of the module at `path`. Raises `NotExpressible` if there is none."""
        if path in self._holding_hooks:
            raise NotExpressible("their block has a hook")
        frames = self.recording.trace.frames[path]
        first, *others = (_FrameWriter(self, path, frame, replacements).write() for frame in frames)
        if any(other["steps"] != first["steps"] for other in others):
            raise NotExpressible(CALLS_DIFFER)
        if any(other.get("rank") != first.get("rank") for other in others):
            raise NotExpressible("their block is called with different numbers of axes")
        return first


class _FrameWriter:
    """Writes the steps for one recorded call of the module at `path`."""

    def __init__(
        self, writer: ForwardWriter, path: str, frame: Frame, replacements: Replacements
    ) -> None:
        self._uses = writer.uses
        self._modules = writer.recording.modules
        self._path = path
        self._frame = frame
        self._replacements = replacements
        self._steps: list[dict[str, Any]] = []
        self._written_out: list[Frame] = []
        self._numbers: dict[Value, int] = {value: n for n, value in enumerate(frame.inputs)}
        """The spec numbers its values: first the inputs, then the result of each step."""

    def write(self) -> ForwardSpec:
        frame = self._frame
        if not _is_plain_call(frame):
            raise NotExpressible("their block does not take tensors and return one tensor")
        if len(self._numbers) < len(frame.inputs):  # nothing says which argument is read where
            raise NotExpressible("their block was given the same tensor twice")
        signature = inspect.signature(type(self._modules[self._path]).forward)
        parameters = list(signature.parameters.values())[1:]
        positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [each.name for each in parameters if each.kind in positional]
        by_position: dict[int | str, str] = dict(enumerate(names))
        given = [by_position.get(key, key) for key in frame.arguments]
        # The new forward has just these parameters, without defaults, so all must have been given.
        if len(names) < len(parameters) or given != names:
            raise NotExpressible("their block has optional, starred or keyword-only arguments")
        self._write_out(frame)
        spec = {"steps": self._steps, "result": self._encode(frame.outputs[0])["value"]}

        # BatchNorm1d takes two or three axes, but a Linear before it has the same channels only
        # with two. So the new forward refuses another number of axes than the example had.
        for call in filter(self._replacements.__contains__, frame.calls()):
            is_norm = call.constants and not layers.layer_operands(call)
            if is_norm and rank(call.outputs[0].shape) < 4:
                spec["rank"] = rank(frame.inputs[0].shape)
        return spec

    def _write_out(self, frame: Frame) -> None:
        """Write a step for each operator and submodule that this call of a module ran."""
        if frame.path is None or not is_inside(frame.path, self._path):
            raise NotExpressible(_OUTSIDE)
        if frame.reads_values:
            raise NotExpressible("their block looks at a tensor's value")
        module = self._modules[frame.path]
        is_patched = "forward" in vars(module) or isinstance(module, torch.fx.GraphModule)
        if is_patched or self._uses.needs_class(frame.path):
            raise NotExpressible("their block has other methods, or code tests its class")
        if not self._uses.has_one_path(frame.path):
            raise NotExpressible("their block's code may do something else on another input")

        self._written_out.append(frame)
        for item in frame.items:
            if isinstance(item, Frame):
                self._write_submodule(item)
            elif item in self._replacements:
                for step in self._replacements[item]:
                    self._add(step)
            elif adds_nothing(item):
                self._add(Step(item.outputs[0], item.args[:1]))
            else:
                self._add(_step_for(item, item.outputs[0]))

    def _write_submodule(self, frame: Frame) -> None:
        if any(call in self._replacements for call in frame.calls()):
            self._write_out(frame)
            return
        path = frame.path or ""
        is_positional = all(isinstance(key, int) for key in frame.arguments)
        if not _is_plain_call(frame) or not is_positional or path in ("", self._path):
            raise NotExpressible(f"their block calls '{path}' with more than tensors")
        if not frame.items and frame.inputs == frame.outputs and self._uses.has_one_path(path):
            return  # such as an Identity
        if not is_inside(path, self._path):  # a shared module may be known by another's path
            inside = self._modules[self._path].named_modules(prefix=self._path)
            path = next((other for other, held in inside if held is self._modules[path]), path)
        self._add(Step(frame.outputs[0], frame.inputs, module=path))

    def _add(self, step: Step) -> None:
        args = self._encode(step.args)
        if not step.module and not step.op:  # write nothing: the result is the argument
            self._numbers[step.result] = args[0]["value"]
            return
        written = {"call": self._relative(step.module)} if step.module else {"op": step.op}
        kwargs = {key: self._encode(item) for key, item in step.kwargs.items()}
        self._numbers[step.result] = len(self._frame.inputs) + len(self._steps)
        self._steps.append({**written, "args": args, "kwargs": kwargs})

    def _relative(self, path: str) -> str:
        """A path from the root, as one from the module that gets the forward."""
        if not is_inside(path, self._path):
            raise NotExpressible(_OUTSIDE)
        return path.removeprefix(self._path).lstrip(".")

    def _encode(self, item: Any) -> Any:
        """An argument as JSON data. For a computed constant, this adds the steps that give it."""
        if isinstance(item, Value):
            if item not in self._numbers:
                raise NotExpressible(_OUTSIDE)
            return {"value": self._numbers[item]}
        if isinstance(item, Constant) and item.is_same_on_every_call:
            if item.slot is not None:  # a parameter or buffer, as it is
                return {"tensor": self._relative(item.slot.name)}
            if item.call is not None and item.call.frame in self._written_out:
                step = _step_for(item.call, Value("constant"))
                self._add(step)
                return self._encode(step.result)
        if isinstance(item, dict):  # a new parameter, from `with_bias`
            return {"tensor": self._relative(item["tensor"])}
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
