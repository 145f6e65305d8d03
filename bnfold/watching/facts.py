"""What the watcher has seen in one process. `mode_checks/ledger.py` writes it, `rules.py` reads it.

A *step* is one round of the optimizers, or one backward pass if the program has no optimizer.
A *burst* is the calls that one stack makes between two backward passes, such as a validation loop.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from bnfold.watching.dataflow import Use, uses_of_result
from bnfold.watching.stacks import Frame, Stack


@dataclass(eq=False)
class Switch:
    """One call of `train()` or `eval()`."""

    stack: Stack
    training: bool
    caller: Frame | None
    """The frame that made the call, outside any overridden `train`."""
    target: Any
    """The watcher's `Layer` for the module on which it was called."""
    is_on_one_layer: bool
    first_call: Any = None
    """The ledger's first `Call` in the mode that it set."""
    restores: bool = False
    """Whether this `train()` undoes an `eval()` of the same function."""
    is_redundant: bool = False
    """Whether this `train()` met a model that was already being trained in train mode."""
    led_to_training: bool = False
    """Whether a call was trained after this `train()`, or the first call after this `eval()`."""
    is_kept: bool = False
    """Whether the first call after this `eval()` ran again after a step, with no new `eval()`."""

    @property
    def is_own(self) -> bool:
        return self.caller is not None and self.caller.is_own


@dataclass(eq=False)
class Model:
    """A module that was called from outside any other module's call."""

    name: str
    is_one_layer: bool
    has_weights: bool
    gradients: int = 0
    """How many backward passes reached it."""
    is_adversarial: bool = False
    """Whether it takes turns with another model, as a generator and a discriminator do."""


@dataclass(eq=False)
class Entry:
    """The suspicious calls of one model from one stack."""

    code: ClassVar[str]
    stack: Stack
    model: Model
    layer: str
    """The first layer to which the mode mattered, and what it did."""
    switch: Switch | None
    """What put that layer in its mode, if that is known."""
    was_trained: bool
    """Whether that layer was trained in train mode before the first of these calls."""
    calls: int = 0
    is_certain: bool = False


@dataclass(eq=False)
class InTrainMode(Entry):
    code = "BNF001"
    builds_graph: bool = False
    is_loaded: bool = False
    """Whether the model's weights came from a state dict or a file."""
    began_on_purpose: bool = False
    """Whether earlier calls from this stack directly followed a `train()`."""
    saw_redundant_train: bool = False
    with_gradient: int = 0
    """How many of the calls a backward pass reached."""
    bursts: int = 0
    """How many bursts a backward pass followed."""
    open_burst: int = 0
    """The calls since the last backward pass."""
    longest_burst: int = 0
    first_step: int = 0
    last_step: int = 0
    weights_change: bool | None = None
    """Whether the weights have changed since the first call. None if they cannot be read."""


class TrainedInEvalMode(Entry):
    code = "BNF002"
    is_repeated: bool = False
    """Whether it happened after more than one `eval()`."""


class Exported(Entry):
    code = "BNF003"


class Recomputed(Entry):
    code = "BNF009"


@dataclass
class Run:
    is_block: bool
    """Whether the user chose the watched lines, by `with bnfold.watch()`."""
    entries: list[Entry] = field(default_factory=list)
    calls: int = 0
    steps: int = 0
    optimizer_steps: int = 0
    has_optimizer: bool = False
    backward_frames: set[Frame] = field(default_factory=set)
    """Every call under which a backward pass has run."""
    unwatched: set[str] = field(default_factory=set)
    """The kinds of code that ran out of the watcher's sight."""
    has_ended: bool = False
    """Whether it ran to its end, without an exception."""
    _uses: dict[tuple[Stack, int], Use] = field(default_factory=dict)

    def uses_of_result(self, stack: Stack) -> Use:
        key = stack, len(self.backward_frames)
        if key not in self._uses:
            try:
                self._uses[key] = uses_of_result(stack, self.backward_frames)
            except RecursionError:  # an expression is too deep to follow, so anything may happen
                self._uses[key] = Use.VALUES | Use.TRAINING
        return self._uses[key]
