"""Run a PyTorch model over the user's data, and watch what reaches each norm that has running statistics."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from bnfold.errors import InputError
from bnfold.inspection.norms import Moments
from bnfold.torch.lift.weighted import NORMS
from bnfold.torch.model.copies import isolated
from bnfold.torch.model.examples import Example, is_batched
from bnfold.torch.model.failures import told
from bnfold.torch.model.operators import by_name, schema_of
from bnfold.torch.model.private import OperatorMode, tree_map_only
from bnfold.torch.model.tensors import stored_tensors, to_numpy

NO_BATCH = "the data holds no batch. Give a DataLoader, a list, or an iterator that is not used up"
_BATCH_ELEMENTS = 1 << 21
_BATCH_FORMS = "A batch is a tensor, a tuple or list whose first item is the input, or a dict of keyword arguments"


def read_batches(
    model: nn.Module | ExportedProgram, batches: Any, size: int | None = None
) -> Iterator[Example]:
    """Turns each batch into a call on the model's device. A lone tensor is taken as the whole data set."""
    tensors = model.state_dict if isinstance(model, ExportedProgram) else stored_tensors(model)
    like = next(
        (tensor for tensor in tensors.values() if tensor.is_floating_point()), torch.empty(0)
    )
    if isinstance(batches, Tensor | np.ndarray | Mapping):
        yield from in_pieces(_call(batches, like), size)
    elif isinstance(batches, Iterable) and not isinstance(batches, str | bytes):
        yield from (_call(batch, like) for batch in batches)
    else:
        raise InputError(
            f"the data is a {type(batches).__name__}. Give an iterable of batches, such as a DataLoader"
        )


def _call(batch: Any, like: Tensor) -> Example:
    def converted(array: Any) -> Tensor:
        tensor = torch.tensor(np.ascontiguousarray(array))
        return tensor.to(like.dtype) if tensor.is_floating_point() else tensor

    given = batch[0] if isinstance(batch, tuple | list) and batch else batch
    given = tree_map_only(
        np.ndarray, converted, dict(given) if isinstance(batch, Mapping) else given
    )
    example = Example((), given) if isinstance(batch, Mapping) else Example((given,))
    if not example.tensors:
        raise InputError(f"a batch of type {type(batch).__name__} holds no tensor. {_BATCH_FORMS}")
    return example.mapped(lambda tensor: tensor.to(like.device))


def in_pieces(data: Example, size: int | None = None) -> Iterator[Example]:
    """Cut along the first axis, into pieces of exactly `size` or else of a size that fits in memory."""
    length = data.batch_size
    if (
        not length
        or not all(is_batched(tensor, length) for tensor in data.tensors)
        or (size or 0) > length
    ):
        yield data
        return
    step = size or max(
        2, _BATCH_ELEMENTS * length // max(1, sum(tensor.numel() for tensor in data.tensors))
    )
    for start in range(0, length - step + 1 if size else length, step):
        yield data.mapped(lambda tensor, start=start: tensor[start : start + step])  # type: ignore[misc]


def _watch(
    by_address: Mapping[int, Moments], adopt: bool, func: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    name = schema_of(func).name
    named = by_name(func, args, kwargs) if name in NORMS else {}
    stored = named.get("running_mean")
    if stored is not None and (moments := by_address.get(stored.data_ptr())) is not None:
        _add(moments, named["input"], per_sample=name == "instance_norm")
        if adopt and moments.count:
            stored.copy_(torch.from_numpy(moments.mean))
            named["running_var"].copy_(torch.from_numpy(moments.variance))
    return func(*args, **kwargs)


def _add(moments: Moments, values: Tensor, per_sample: bool) -> None:
    if not values.numel():
        return
    values = values.to(torch.promote_types(values.dtype, torch.float32)).reshape(
        *values.shape[:2], -1
    )
    variance, mean = torch.var_mean(values, (2,) if per_sample else (0, 2), correction=0)
    if per_sample:  # an InstanceNorm stores the average of each sample's own statistics
        variance, mean = variance.mean(0), mean.mean(0)
    moments.add(
        len(values),
        values.numel() // len(mean),
        to_numpy(mean),
        to_numpy(variance),
        pooled=not per_sample,
    )


def measure(
    model: nn.Module, calls: Iterable[Example], moments: Mapping[str, Moments], adopt: bool = False
) -> int:
    """Fill `moments`, which are keyed by the name of each running mean. Returns the number of batches.

    With `adopt`, each norm takes on what has been measured so far, just before it runs. `model` must be a copy.
    """
    stored, count = stored_tensors(model), 0
    by_address = {stored[name].data_ptr(): each for name, each in moments.items() if name in stored}
    for count, call in enumerate(calls, 1):
        try:
            with isolated(count):
                given = call.fresh()
                with OperatorMode(partial(_watch, by_address, adopt)):
                    given.run(model)
        except Exception as error:
            raise InputError(
                f"the model fails on batch {count}: {told(error).rstrip('.')}. {_BATCH_FORMS}"
            ) from error
    if not count:
        raise InputError(NO_BATCH)
    return count
