"""Measure a PyTorch model's running statistics again.

`torch.optim.swa_utils.update_bn` switches Dropout on, which inflates every variance after it, and
it gives a short last batch the weight of a full one. Here the model stays in eval mode, and each
norm uses the statistics of all the data so far, so the result depends little on the batch size.
"""

from collections.abc import Iterable
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from bnfold.errors import InputError
from bnfold.inspection.norms import Moments
from bnfold.torch.inspect.data import measure, read_batches
from bnfold.torch.model.closures import ForbidTensorsOf
from bnfold.torch.model.copies import check_materialized, eval_copy, rewrap, unwrap
from bnfold.torch.model.editing import replace_tensor
from bnfold.torch.model.private import NormBase
from bnfold.torch.model.tensors import join


def recalibrate(model: Any, batches: Iterable[Any]) -> nn.Module:
    """Do `bnfold.recalibrate`: return a copy in eval mode with the statistics of `batches`."""
    if not isinstance(model, nn.Module) or isinstance(unwrap(model), torch.jit.ScriptModule):
        advice = "Give the torch.nn.Module, and export or script it afterwards"
        raise InputError(f"cannot recalibrate a {type(model).__name__}. {advice}")
    source = unwrap(model)  # the model inside wrappers such as DataParallel
    check_materialized(source)
    moments = {
        path: Moments()
        for path, module in source.named_modules()
        if isinstance(module, NormBase) and module.running_mean is not None
    }
    if not moments:
        advice = "Recalibrate before you fold or freeze it"
        raise InputError(f"the model has no BatchNorm with running statistics. {advice}")

    # A scratch copy runs, so that whatever the model caches on the way stays out of the result.
    scratch = eval_copy(source)
    calls = read_batches(scratch, _with_progress(batches))
    by_mean = {join(path, "running_mean"): seen for path, seen in moments.items()}
    with ForbidTensorsOf(source):  # the copy must not reach the user's tensors through a closure
        # `adopt` gives each norm, just before it runs, the statistics that were measured so far.
        count = measure(scratch, calls, by_mean, adopt=True)
    if not any(seen.count for seen in moments.values()):
        raise InputError("no BatchNorm ran on these batches. Give data that reaches them")

    result = eval_copy(source)
    with torch.inference_mode(False):
        for path, seen in moments.items():
            if seen.count:
                _store(path, result.get_submodule(path), seen, count)
    return rewrap(model, result, in_eval_mode=True)


def _with_progress(batches: Any) -> Any:
    """Show a progress bar in a terminal or a notebook, if there are batches to count."""
    is_one_item = isinstance(batches, str) or hasattr(batches, "shape") or hasattr(batches, "keys")
    if is_one_item or not isinstance(batches, Iterable):
        return batches
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        return track(batches, "Recalibrating", console=console)
    return batches


def _store(path: str, norm: Any, seen: Moments, batches: int) -> None:
    """`seen` holds each channel's mean and biased variance, over `count` values a channel."""
    if seen.count < 2:
        raise InputError(
            f"'{path}' saw one value for each channel, which has no variance. Give more data"
        )
    unbiased = seen.variance * seen.count / (seen.count - 1)
    for name, values in ("running_mean", seen.mean), ("running_var", unbiased):
        tensor = torch.from_numpy(values).to(getattr(norm, name))
        if not tensor.isfinite().all():
            advice = "Check the data, and the weights before it"
            raise InputError(f"the statistics of '{path}' came out NaN or infinite. {advice}")
        replace_tensor(norm, name, tensor)
    if norm.num_batches_tracked is not None:
        # With momentum=None, PyTorch weighs later batches by this count, so it must be right.
        # Otherwise it is 0, because `inspect` would report a small count as too little training.
        norm.num_batches_tracked.fill_(batches if norm.momentum is None else 0)
