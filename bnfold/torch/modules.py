"""The modules that a folded model contains. Pickles refer to these classes by name, so they must not move.

Where a forward method had to change, a program takes its place: plain JSON data, so that a checkpoint can hold it.

    {"steps": [{"call": "merged", "args": [{"value": 0}]}, {"op": "relu", "args": [{"value": 1}]}], "result": 2}

Values are numbered: the inputs, then the result of each step. A step calls a submodule or one of `OPERATORS`.
"""

import inspect
import warnings
from types import CodeType
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch._jit_internal import is_scripting

Program = dict[str, Any]

_ACTIVATIONS = "relu relu6 leaky_relu gelu silu mish elu selu celu hardtanh hardswish hardsigmoid sigmoid tanh"
_ARITHMETIC = "add sub mul div neg abs clamp clamp_min squeeze unsqueeze transpose t"
_OTHERS = (
    "rsub prelu softplus softmax log_softmax mean cat clone contiguous permute flatten unflatten view reshape view_as "
    "reshape_as pad linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d batch_norm "
    "instance_norm layer_norm group_norm max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d matmul mm numpy_T mT"
)
_IN_PLACE_TOO = [name + ending for name in f"{_ACTIVATIONS} {_ARITHMETIC}".split() for ending in ("", "_")]
OPERATORS = {name: getattr(torch.ops.aten, name) for name in (*_IN_PLACE_TOO, *_OTHERS.split())}
FORMATS = {
    str(layout).removeprefix("torch."): layout
    for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d, torch.preserve_format)
}


class _InferenceOnly(nn.Module):
    def train(self, mode: bool = True) -> Self:
        if mode:
            warnings.warn(
                "This model was folded by bnfold and is for inference: its BatchNorm layers are gone. "
                "Train the original and fold it again.",
                stacklevel=1,
            )
        return super().train(mode)


class Folded(_InferenceOnly, nn.Identity):
    """Stands where a BatchNorm was."""


class Rewritten(_InferenceOnly):
    """Replaces a module that did more than the part that was folded. Its program does the rest."""

    __jit_ignored_attributes__ = ("program",)
    program: Program

    def forward(self, input: Tensor, *others: Tensor) -> Tensor:
        return run(self, self.program, input, *others)

    def extra_repr(self) -> str:
        return " -> ".join(step.get("call") or step["op"] for step in self.program["steps"])


class Forwarding(Rewritten):
    """A faster `Rewritten` for a program that only calls one child. Interpreting it would slow small layers."""

    target: str

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if is_scripting():
            for name, child in self.named_children():  # TorchScript cannot look a child up by name
                if name == self.target:
                    input = child(input)
        else:
            input = cast(nn.Module, self._modules[self.target])(input)
        return input


class RootForward:
    """Stands in for the root's forward method, and takes arguments under the same names."""

    __name__ = "forward"

    def __init__(self, model: nn.Module, program: Program) -> None:
        self.model, self.program = model, program
        self.names = list(inspect.signature(type(model).forward).parameters)[1:]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).forward.__get__(self.model))

    @property
    def __code__(self) -> CodeType:
        """The code of the original forward, which torch.export reads."""
        return type(self.model).forward.__code__

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        by_keyword = self.names[len(args) :]
        if len(args) > len(self.names) or sorted(kwargs) != sorted(by_keyword):
            raise TypeError(f"forward() takes exactly the arguments {', '.join(self.names)}")
        return run(self.model, self.program, *args, *[kwargs[name] for name in by_keyword])


class ScaleShift(nn.Module):
    """A BatchNorm as a multiplication and an addition along one axis."""

    def __init__(self, channels: int, axis: int, device: str | None = None) -> None:
        super().__init__()
        self.axis = axis
        self.weight = nn.Parameter(torch.ones(channels, device=device))
        self.bias = nn.Parameter(torch.zeros(channels, device=device))

    def forward(self, x: Tensor) -> Tensor:
        shape = [-1] + [1] * (x.dim() - 1 - self.axis % x.dim())
        return x * self.weight.view(shape) + self.bias.view(shape)


def run(module: nn.Module, program: Program, *inputs: Tensor) -> Tensor:
    values = list(inputs)
    for step in program["steps"]:
        if "call" in step:
            name = step["call"]
            child = module._modules[name] if name in module._modules else _member(module, name)  # getattr is slow
            values.append(child(*[values[item["value"]] for item in step["args"]]))  # type: ignore[misc]
        else:
            kwargs = {name: _operand(module, values, item) for name, item in step.get("kwargs", {}).items()}
            values.append(OPERATORS[step["op"]](*_operand(module, values, step["args"]), **kwargs))
    result: Tensor = values[program["result"]]
    return result


def _operand(module: nn.Module, values: list[Tensor], item: Any) -> Any:
    if isinstance(item, list):
        return [_operand(module, values, part) for part in item]
    if not isinstance(item, dict):
        return item
    if "value" in item:
        return values[item["value"]]
    return _member(module, item["tensor"]) if "tensor" in item else FORMATS[item["format"]]


def _member(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module
