"""The interface behind which the two frameworks differ.

`onnx/adapter.py` and `torch/adapter.py` each provide it, so the public functions and the commands
are written once. `FoldOptions` says what to fold, `RunOptions` how to run the models, and
`GivenCalls` holds the example arguments of a PyTorch model.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from bnfold.options import FoldOptions, GivenCalls, RunOptions
from bnfold.report.types import Report, Timing, Verification

if TYPE_CHECKING:
    from bnfold.inspection.inspected import Inspected


class Folded(Protocol):
    """A folded model, beside the source that it came from."""

    @property
    def report(self) -> Report:
        """The report so far, without verification or timings."""

    @property
    def differs(self) -> bool:
        """False when the model was left as it was, so that there is nothing to verify or time."""

    @property
    def model(self) -> Any:
        """The folded model, of the source's type."""

    def verify(self, options: RunOptions) -> Verification:
        """Compare with the source. A model that cannot be run gives "could-not-check"."""

    def bench(self, options: RunOptions) -> list[Timing]:
        """Time against the source. Raises `InputError` if the models cannot be run."""

    def save(self, path: Path) -> None:
        """Write the model, whole or not at all. Raises `InputError`."""


class Adapter(Protocol):
    """Each framework's `adapter` module is one. No method changes a model that it is given."""

    def fold(self, model: Any, options: FoldOptions, given: GivenCalls, /) -> Folded:
        """Fold a copy, without verifying it. Raises `InputError` or `TrainingModeError`."""

    def verify(
        self, first: Any, second: Any, running: RunOptions, given: GivenCalls, /
    ) -> Verification:
        """Compare any two models."""

    def bench(
        self, first: Any, second: Any, running: RunOptions, given: GivenCalls, /
    ) -> list[Timing]:
        """Time the second model against the first."""

    def inspect(
        self, model: Any, options: FoldOptions, running: RunOptions, given: GivenCalls, /
    ) -> "Inspected":
        """Find the norms, plan a fold, and measure statistics on `running.inputs`."""
