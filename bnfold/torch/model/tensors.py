"""Find the tensors in modules and in nested arguments, name them by path, and convert them.

A path is a dotted name as in `named_modules` and `state_dict`, such as "layer1.0.conv.weight".
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.core.arrays import Array
from bnfold.core.precision import PRECISIONS, Precision
from bnfold.torch.model.private import buffers_of, parameters_of, unsaved_buffers_of

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def named_tensors(
    item: Any, name: str = "", ancestors: tuple[int, ...] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in nested containers and plain objects, with a path such as `[0].logits`.

    Callables, which include `nn.Module`s, and Python modules are not searched.
    """
    is_container = isinstance(item, Mapping | list | tuple)
    is_code = callable(item) or isinstance(item, ModuleType)
    if isinstance(item, Tensor):
        yield name, item
    elif id(item) not in ancestors and (is_container or not is_code):  # an ancestor is a cycle
        for key, part in named_parts(item):
            yield from named_tensors(part, f"{name}{key}", (*ancestors, id(item)))


def named_parts(item: Any) -> list[tuple[str, Any]]:
    """What a container or an object holds, by keys such as `[0]` and `.logits`."""
    if isinstance(item, Mapping):
        return [(f"[{key!r}]", part) for key, part in item.items()]
    if isinstance(item, list | tuple):
        return [(f"[{index}]", part) for index, part in enumerate(item)]
    members = dict(getattr(item, "__dict__", {}))
    if dataclasses.is_dataclass(item):  # it may have slots
        members |= {each.name: getattr(item, each.name, None) for each in dataclasses.fields(item)}
    return [(f".{name}", part) for name, part in members.items()]


def tensors_in(item: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(item)]


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that a module holds itself."""
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return dict(parameters) | dict(module.named_buffers(recurse=False, remove_duplicate=False))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tied tensor appears once for each module that holds it."""
    return {
        join(path, name): tensor
        for path, module in model.named_modules()
        for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items())
        if tensor is not None
    }


def first_float_tensor(tensors: Mapping[str, Tensor]) -> Tensor:
    """The weight whose dtype and device a model's inputs should have, or else a CPU float."""
    return next((each for each in tensors.values() if each.is_floating_point()), torch.empty(0))


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that a state dict holds."""
    unsaved = unsaved_names(dict(model.named_modules()))
    return {name: tensor for name, tensor in stored_tensors(model).items() if name not in unsaved}


def unsaved_names(modules: Mapping[str, nn.Module]) -> set[str]:
    """The buffers that a state dict leaves out."""
    return {
        join(path, name) for path, module in modules.items() for name in unsaved_buffers_of(module)
    }


def join(path: str, name: str) -> str:
    """Join two dotted paths. The root's path is the empty string."""
    return f"{path}.{name}" if path and name else path or name


def paths_around(path: str) -> list[str]:
    """The path with its ancestors, outermost first: "a.b" gives ["", "a", "a.b"]."""
    return ["", *accumulate(path.split("."), join)]


def is_inside(path: str, ancestor: str) -> bool:
    """Whether `path` is `ancestor` or lies below it. The root, "", holds every path."""
    return not ancestor or path == ancestor or path.startswith(f"{ancestor}.")


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor, and no subclass that computes in its own way."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def memory_of(tensor: Tensor) -> int:
    """A number that is the same for tensors that share their storage."""
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) else id(tensor)


def tied_names(tensors: Mapping[str, Tensor]) -> set[str]:
    """The tensors that share their storage with another one."""
    holders = Counter(map(memory_of, tensors.values()))
    return {name for name, tensor in tensors.items() if holders[memory_of(tensor)] > 1}


def precision_of(dtype: torch.dtype) -> Precision | None:
    """The range and rounding of a float type, or None for a type that cannot take a fold."""
    return PRECISIONS.get(str(dtype).removeprefix("torch."))


def to_numpy(tensor: Tensor) -> Array:
    """Convert without loss. The array may share the tensor's memory.

    A nested tensor becomes one flat array, and a complex one gets a last axis of size two.
    """
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.to_dense().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.dtype is not torch.float64:
        tensor = tensor.float()  # NumPy has no bfloat16
    return tensor.numpy(force=True)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether its strides are channels-last. `is_contiguous` cannot tell for a 1×1 kernel."""
    if tensor.dim() not in _CHANNELS_LAST:
        return False
    plain = torch.empty(tensor.shape, device="meta")
    return plain.stride() != tensor.stride() == channels_last(plain).stride()


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=_CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format))
