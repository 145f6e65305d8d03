"""Time two PyTorch models in eager mode, to show the speed-up from folding the BatchNorms.

An `Example` holds the arguments of one call.
"""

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
    before: nn.Module, after: nn.Module, example: Example, options: RunOptions
) -> list[Timing]:
    """Time two models on one example. Pass copies, since a run may change a model."""
    check_options(options)  # refuses those that only ONNX models take
    tensors = [*example.tensors, *stored_tensors(before).values()]
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}

    def runner(model: nn.Module) -> Callable[[], None]:
        given = example.cloned()  # a model may write to its inputs

        def run() -> None:
            given.run(model)
            for device in devices:  # an accelerator works on after the call has returned
                torch.accelerator.synchronize(device)

        return run

    where = ", ".join(sorted(map(str, devices))) or threads_label(options.threads)
    setting = f"eager PyTorch, {where}"
    on_one_thread = options.threads == 1 and not devices  # then CPU time is measured
    users_threads = torch.get_num_threads()
    torch.set_num_threads(options.threads)
    try:
        # Run in inference mode, and turn an error of the model into an `InputError`.
        with isolated(options.seed), failing_as(example.failure):
            return [time_pair(runner(before), runner(after), setting, on_one_thread=on_one_thread)]
    finally:
        torch.set_num_threads(users_threads)
