"""Run a folded model so that each fold starts from the original's own tensors, where no rounding has added up."""

from collections.abc import Mapping

from torch import Tensor, nn

from bnfold.core.arrays import Array
from bnfold.torch.model.examples import Example
from bnfold.torch.verify.capture import capture


def inner_tensors(model: nn.Module, example: Example, inner: Mapping[str, str], seed: int) -> dict[str, Tensor]:
    """Whole, not thinned."""
    found: dict[str, Tensor] = {}
    capture(model, example, inner, "", seed, lambda name, tensor: found.setdefault(name, tensor.clone()))
    return found


def restarted(
    model: nn.Module, example: Example, inner: Mapping[str, str], seed: int, originals: Mapping[str, Tensor]
) -> dict[str, Array]:
    """The inner tensors. Each is kept as the model computes it, and then overwritten with the original's."""

    def overwrite(name: str, tensor: Tensor) -> None:
        if name in originals and originals[name].shape == tensor.shape:
            tensor.copy_(originals[name])

    found = capture(model, example, inner, "", seed, overwrite)
    return {probe.name: found.arrays[probe.name] for probe in found.probes if probe.fold}
