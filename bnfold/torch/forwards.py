"""Turn a program into a Python function, which TorchScript, torch.fx and torch.compile read like any other.

A program is plain JSON data, so that a checkpoint can hold it.

    {"steps": [{"call": "merged", "args": [{"value": 0}]}, {"op": "relu", "args": [{"value": 1}]}], "result": 2}

With `"rank": 2`, it refuses a first input with another number of axes.

Values are numbered: the inputs, then the result of each step. A step calls a submodule or one of `OPERATORS`.
A checkpoint may come from anyone, so its text enters the source only as a literal or as a checked name.
"""

import hashlib
import keyword
import linecache
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import fx, nn

from bnfold.errors import InputError  # noqa: F401 (the generated source raises it)

Program = dict[str, Any]

_ACTIVATIONS = (
    "relu relu6 leaky_relu gelu silu mish elu selu celu hardtanh hardswish hardsigmoid sigmoid tanh"
)
_ARITHMETIC = "add sub mul div neg abs clamp clamp_min squeeze unsqueeze transpose t"
_OTHERS = (
    "rsub prelu softplus softmax log_softmax mean cat clone contiguous permute flatten unflatten view reshape view_as "
    "reshape_as pad linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d batch_norm "
    "instance_norm layer_norm group_norm max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d matmul mm numpy_T mT"
)
_IN_PLACE_TOO = [
    name + ending for name in f"{_ACTIVATIONS} {_ARITHMETIC}".split() for ending in ("", "_")
]
OPERATORS = frozenset({*_IN_PLACE_TOO, *_OTHERS.split()})
FORMATS = {
    str(layout).removeprefix("torch."): layout
    for layout in (
        torch.contiguous_format,
        torch.channels_last,
        torch.channels_last_3d,
        torch.preserve_format,
    )
}


def source_of(program: Program, parameters: Sequence[str] | None) -> str:
    """The source of a forward method with these parameters. With None, it takes any number of tensors."""
    if parameters is None:
        header, value = "input, *others", "_values[{}]"
        lines = ["_values = [input, *others]"]
        lines += [f"_values.append({_step(step, value)})" for step in program["steps"]]
    else:
        header, value = ", ".join(map(_name, parameters)), "_value_{}"
        results = [*parameters, *(_step(step, value) for step in program["steps"])]
        lines = [f"{value.format(number)} = {result}" for number, result in enumerate(results)]
    lines[:0] = _checks(program, parameters[0] if parameters else "input")
    lines.append(f"return {_operand({'value': program['result']}, value)}")
    return f"def forward(self, {header}):\n" + "".join(f"    {line}\n" for line in lines)


def _checks(program: Program, first: str) -> list[str]:
    """The lines before the steps. `first` is the name of the first parameter."""
    lines = ["if not torch.jit.is_scripting():", f"    show_buffers_to_fx(self, {first})"]
    if "rank" in program:
        rank = int(program["rank"])
        problem = f"bnfold folded this module for inputs with {rank} axes. Fold again for others"
        lines.append(f"if isinstance({first}, torch.Tensor) and {first}.dim() != {rank}:")
        lines.append(f"    raise InputError({problem!r})")
    return lines


def show_buffers_to_fx(module: nn.Module, argument: Any) -> None:
    """Keep the stand-ins' buffers in a copy by torch.fx, which drops what no node reads.

    They stop weights from crossing to the unfolded class, and a strict load expects them.
    """
    if isinstance(argument, fx.Proxy):
        for part in module.modules():
            if getattr(part, "is_stand_in", False):
                for buffer in part.buffers(recurse=False):
                    argument.tracer.create_arg(buffer)


def function_of(source: str) -> Callable[..., Any]:
    file = f"<bnfold program {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (
        len(source),
        None,
        source.splitlines(keepends=True),
        file,
    )  # for `inspect.getsource`
    namespace = dict(globals())  # torch.compile looks up the same names in this module
    exec(compile(source, file, "exec"), namespace)
    function: Callable[..., Any] = namespace["forward"]
    return function


def _step(step: dict[str, Any], value: str) -> str:
    callee = (
        _member(step["call"])
        if "call" in step
        else f"torch.ops.aten.{_listed(step['op'], OPERATORS)}"
    )
    args = [_operand(item, value) for item in step["args"]]
    kwargs = [
        f"{_name(key)}={_operand(item, value)}" for key, item in step.get("kwargs", {}).items()
    ]
    return f"{callee}({', '.join(args + kwargs)})"


def _operand(item: Any, value: str) -> str:
    if isinstance(item, list):
        parts = ", ".join(_operand(part, value) for part in item)
        return f"[{parts}]" if item else "()"  # TorchScript takes [] for a list of tensors
    if isinstance(item, dict):
        if "value" in item:
            return value.format(int(item["value"]))
        return (
            _member(item["tensor"])
            if "tensor" in item
            else f"torch.{_listed(item['format'], FORMATS)}"
        )
    if isinstance(item, float):
        return repr(float(item)) if math.isfinite(item) else f"float('{float(item)}')"
    if item is None or isinstance(item, bool):
        return repr(item)
    return ascii(str(item)) if isinstance(item, str) else repr(int(item))


def _member(path: str) -> str:
    found = "self"
    for name in path.split("."):
        found = f"getattr({found}, {name!a})"
    return found


def _listed(name: str, allowed: Container[str]) -> str:
    if name not in allowed:
        raise ValueError(f"a program names {name!r}")
    return name


def _name(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"a program names {name!r}")
    return name
