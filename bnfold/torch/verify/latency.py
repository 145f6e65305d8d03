"""Time two PyTorch models in eager mode on an `Example`, the arguments of one call."""

from collections.abc import Callable

import torch
from torch import nn

from bnfold.options import RunOptions
from bnfold.report.types import Timing
from bnfold.torch.model.examples import Example
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.running import isolated
from bnfold.torch.model.tensors import stored_tensors
from bnfold.torch.verify.outputs import check_options
from bnfold.verification.timing import threads_label, time_pair


def time_models(
    before: nn.Module, after: nn.Module, example: Example, running: RunOptions
) -> list[Timing]:
    """Time two copies that nobody else holds, on one example."""
    check_options(running)
    tensors = [*example.tensors, *stored_tensors(before).values()]
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}

    def runner(model: nn.Module) -> Callable[[], None]:
        given = example.cloned()  # a model may write to its inputs

        def run() -> None:
            given.run(model)
            for device in devices:
                torch.accelerator.synchronize(device)

        return run

    where = ", ".join(sorted(map(str, devices))) or threads_label(running.threads)
    setting = f"eager PyTorch, {where}"
    on_one_thread = running.threads == 1 and not devices
    users_threads = torch.get_num_threads()
    torch.set_num_threads(running.threads)
    try:
        # Run in inference mode, and turn an error of the model into an `InputError`.
        with isolated(running.seed), failing_as(example.failure):
            return [time_pair(runner(before), runner(after), setting, on_one_thread=on_one_thread)]
    finally:
        torch.set_num_threads(users_threads)
