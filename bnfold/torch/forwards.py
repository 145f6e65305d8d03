"""Generate the `forward` method of a module that a fold has rewritten.

The method is described by a `ForwardSpec`. That is plain JSON data, so a checkpoint can hold it:

    {"steps": [{"call": "merged", "args": [{"value": 0}]},
               {"op": "relu", "args": [{"value": 1}]}],
     "result": 2}

Values are numbered: first the inputs, then the result of each step. A step calls a submodule or
one of `OPERATORS`. With `"rank": 2`, the method refuses a first input with another number of axes.
The spec becomes Python source, which TorchScript, torch.fx and torch.compile can all read:

    def forward(self, x):
        ...  # checks that come before the steps
        _value_0 = x
        _value_1 = getattr(self, 'merged')(_value_0)
        _value_2 = torch.ops.aten.relu(_value_1)
        return _value_2

A checkpoint may come from anyone, so its text enters the source only as a literal or checked name.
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

ForwardSpec = dict[str, Any]

_WITH_IN_PLACE_FORM = """
    relu relu6 leaky_relu gelu silu mish elu selu celu hardtanh hardswish hardsigmoid sigmoid tanh
    add sub mul div neg abs clamp clamp_min squeeze unsqueeze transpose t
"""
_OTHERS = """
    rsub prelu softplus softmax log_softmax mean cat clone contiguous permute flatten unflatten
    view reshape view_as reshape_as pad linear matmul mm numpy_T mT
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    batch_norm instance_norm layer_norm group_norm max_pool1d max_pool2d max_pool3d
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
"""
OPERATORS = frozenset(
    [name + ending for name in _WITH_IN_PLACE_FORM.split() for ending in ("", "_")]
    + _OTHERS.split()
)
FORMATS = {
    "contiguous_format": torch.contiguous_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
    "preserve_format": torch.preserve_format,
}


def source_of(spec: ForwardSpec, parameters: Sequence[str] | None) -> str:
    """The source of a `forward` with these parameters. With None, it takes any number of inputs."""
    if parameters is None:
        header = "input, *others"
        variable = "_values[{}]"
        lines = ["_values = [input, *others]"]
        lines += [f"_values.append({_step(step, variable)})" for step in spec["steps"]]
    else:
        header = ", ".join(map(_name, parameters))
        variable = "_value_{}"
        results = [*parameters, *(_step(step, variable) for step in spec["steps"])]
        lines = [f"{variable.format(number)} = {result}" for number, result in enumerate(results)]
    checks = _checks(spec, parameters[0] if parameters else "input")
    body = [*checks, *lines, f"return {variable.format(int(spec['result']))}"]
    return f"def forward(self, {header}):\n" + "".join(f"    {line}\n" for line in body)


def _checks(spec: ForwardSpec, first: str) -> list[str]:
    """The lines before the steps. `first` is the name of the first parameter."""
    lines = ["if not torch.jit.is_scripting():", f"    show_buffers_to_fx(self, {first})"]
    if "rank" in spec:
        rank = int(spec["rank"])
        problem = f"bnfold folded this module for inputs with {rank} axes. Fold again for others"
        lines.append(f"if isinstance({first}, torch.Tensor) and {first}.dim() != {rank}:")
        lines.append(f"    raise InputError({problem!r})")
    return lines


def show_buffers_to_fx(module: nn.Module, argument: Any) -> None:
    """Keep the buffers of removed modules in a copy by torch.fx, which drops what no node reads.

    They stop folded weights from loading into the unfolded class, and a strict load expects them.
    """
    if isinstance(argument, fx.Proxy):
        for part in module.modules():
            if getattr(part, "is_stand_in", False):
                for buffer in part.buffers(recurse=False):
                    argument.tracer.create_arg(buffer)


def function_of(source: str) -> Callable[..., Any]:
    """Compile the result of `source_of`."""
    file = f"<bnfold forward {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # TorchScript reads the source with `inspect.getsource`, which looks here.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = dict(globals())  # torch.compile looks up the same names in this module
    exec(compile(source, file, "exec"), namespace)
    function: Callable[..., Any] = namespace["forward"]
    return function


def _step(step: dict[str, Any], variable: str) -> str:
    """The source of one call. `variable` is the format of a value's name, such as `_value_{}`."""
    if "call" in step:
        callee = _member(step["call"])
    else:
        callee = f"torch.ops.aten.{_listed(step['op'], OPERATORS)}"
    arguments = [_operand(item, variable) for item in step["args"]]
    for key, item in step.get("kwargs", {}).items():
        arguments.append(f"{_name(key)}={_operand(item, variable)}")
    return f"{callee}({', '.join(arguments)})"


def _operand(item: Any, variable: str) -> str:
    match item:
        case []:
            return "()"  # TorchScript takes [] for a list of tensors
        case list():
            return f"[{', '.join(_operand(part, variable) for part in item)}]"
        case {"value": number}:
            return variable.format(int(number))
        case {"tensor": path}:
            return _member(path)
        case {"format": name}:
            return f"torch.{_listed(name, FORMATS)}"
        case float():
            return repr(float(item)) if math.isfinite(item) else f"float('{float(item)}')"
        case None | bool():
            return repr(item)
        case str():
            return ascii(str(item))
    return repr(int(item))


def _member(path: str) -> str:
    found = "self"
    for name in path.split("."):
        found = f"getattr({found}, {name!a})"
    return found


def _listed(name: str, allowed: Container[str]) -> str:
    if name not in allowed:
        raise ValueError(f"a forward names {name!r}")
    return name


def _name(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"a forward names {name!r}")
    return name
