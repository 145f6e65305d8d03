"""Run a PyTorch model over the user's data, and measure the input of each BatchNorm.

`inspect` compares the measurements with the running statistics, and `recalibrate` stores them. The
data is first turned into `Example`s, each the arguments of one call. A dispatch mode then sees each
norm operator, so functional calls, subclasses and exported programs are all measured alike.
"""

from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from bnfold.errors import InputError
from bnfold.inspection.norms import Moments
from bnfold.torch.lift.affines import NORMS
from bnfold.torch.model.examples import Example, is_batched
from bnfold.torch.model.failures import described
from bnfold.torch.model.operators import by_name, schema_of
from bnfold.torch.model.private import OperatorMode, tree_map_only
from bnfold.torch.model.running import isolated
from bnfold.torch.model.tensors import first_float_tensor, stored_tensors, to_numpy

NO_BATCH = "the data holds no batch. Give a DataLoader, a list, or an iterator that is not used up"
_BATCH_ELEMENTS = 1 << 21  # input elements in one batch, if we choose its size
_BATCH_FORMS = (
    "A batch is a tensor, a tuple or list whose first item is the input, "
    "or a dict of keyword arguments"
)


def read_batches(
    model: nn.Module | ExportedProgram, batches: Any, size: int | None = None
) -> Iterator[Example]:
    """Turn each batch into a call on the model's device. A lone tensor is the whole data set."""
    tensors = model.state_dict if isinstance(model, ExportedProgram) else stored_tensors(model)
    like = first_float_tensor(tensors)
    if isinstance(batches, Tensor | np.ndarray | Mapping):
        yield from split_batches(_as_call(batches, like), size)
    elif isinstance(batches, Iterable) and not isinstance(batches, str | bytes):
        yield from (_as_call(batch, like) for batch in batches)
    else:
        advice = "Give an iterable of batches, such as a DataLoader"
        raise InputError(f"the data is a {type(batches).__name__}. {advice}")


def _as_call(batch: Any, like: Tensor) -> Example:
    """Move the batch to the device of the weight `like`. NumPy floats also get its dtype."""

    def to_tensor(array: Any) -> Tensor:
        tensor = torch.tensor(np.ascontiguousarray(array))
        return tensor.to(like.dtype) if tensor.is_floating_point() else tensor

    arguments: Any
    if isinstance(batch, Mapping):
        arguments = (), dict(batch)
    elif isinstance(batch, tuple | list):
        arguments = tuple(batch[:1]), {}  # the rest are labels
    else:
        arguments = (batch,), {}
    example = Example(*tree_map_only(np.ndarray, to_tensor, arguments))
    if not example.tensors:
        raise InputError(f"a batch of type {type(batch).__name__} holds no tensor. {_BATCH_FORMS}")
    return example.mapped(lambda tensor: tensor.to(like.device))


def split_batches(data: Example, size: int | None = None) -> Iterator[Example]:
    """Cut a data set into batches of exactly `size`, or else of a size that fits in memory."""
    length = data.batch_size
    is_splittable = all(is_batched(tensor, length) for tensor in data.tensors)
    if not length or not is_splittable or (size and size > length):
        yield data
        return
    if size:
        length -= length % size  # a program with a fixed batch size cannot take a shorter last one
    else:
        elements = sum(tensor.numel() for tensor in data.tensors)
        size = max(2, _BATCH_ELEMENTS * length // max(1, elements))
    for start in range(0, length, size):
        yield data.mapped(itemgetter(slice(start, start + size)))


def measure(
    model: nn.Module, calls: Iterable[Example], moments: Mapping[str, Moments], adopt: bool = False
) -> int:
    """Measure the input of each norm, and return the number of batches.

    Args:
        model: A copy, which may change as it runs.
        calls: The batches.
        moments: Where to add the measurements, by the path of each norm's running mean.
        adopt: Just before a norm runs, give it the statistics that were measured so far. Later
            norms then see about the inputs that they will have in the recalibrated model.
    """
    stored = stored_tensors(model)
    # An operator is given tensors and no names, so a norm is known by its running mean's address.
    by_address = {stored[name].data_ptr(): each for name, each in moments.items() if name in stored}

    def run_operator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = schema_of(func).name
        named = by_name(func, args, kwargs) if name in NORMS else {}
        mean = named.get("running_mean")
        if mean is not None and mean.data_ptr() in by_address:
            seen = by_address[mean.data_ptr()]
            _add(seen, named["input"], per_sample=name == "instance_norm")
            if adopt and seen.count:
                mean.copy_(torch.from_numpy(seen.mean))
                named["running_var"].copy_(torch.from_numpy(seen.variance))
        return func(*args, **kwargs)

    count = 0
    for count, call in enumerate(calls, 1):
        try:
            with isolated(seed=count):  # inference mode, with repeatable random numbers
                given = call.cloned()
                with OperatorMode(run_operator):
                    given.run(model)
        except Exception as error:
            raise InputError(
                f"the model fails on batch {count}: {described(error).rstrip('.')}. {_BATCH_FORMS}"
            ) from error
    if not count:
        raise InputError(NO_BATCH)
    return count


def _add(moments: Moments, values: Tensor, per_sample: bool) -> None:
    if not values.numel():
        return
    samples, channels = values.shape[:2]
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    values = values.reshape(samples, channels, -1)
    if per_sample:  # an InstanceNorm stores the average of each sample's own statistics
        variance, mean = (each.mean(0) for each in torch.var_mean(values, 2, correction=0))
    else:
        variance, mean = torch.var_mean(values, (0, 2), correction=0)
    count = values.numel() // channels
    moments.add(samples, count, to_numpy(mean), to_numpy(variance), pooled=not per_sample)
