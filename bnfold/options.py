"""The user's settings, checked and grouped, as the ONNX and PyTorch adapters receive them.

Most fields are keywords of `bnfold.fold`, and flags of the command, under the same names.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from bnfold.errors import InputError

if TYPE_CHECKING:
    from bnfold.core.planner import MergeFilter, PlanOptions

MAX_THREADS = 1024

Leftover = Literal["keep", "conv", "affine"]
Progress = Callable[[str], None]


class GivenCalls(NamedTuple):
    """What the user calls a PyTorch model with, as given. An ONNX model has none."""

    args: Any = None
    kwargs: Any = None
    calls: Sequence[Any] = ()  # further example calls, for layers that the first does not run

    @property
    def is_empty(self) -> bool:
        # Not by truth value: an argument may be an array.
        return all(part is None or (isinstance(part, tuple) and not part) for part in self)


@dataclass(frozen=True)
class FoldOptions:
    """What to fold, and how."""

    keep: Sequence[str] = ()  # glob patterns for the layers to leave alone
    merge: bool = True  # whether to merge linear layers
    leftover: Leftover = "keep"  # the operators in which to write a BatchNorm that cannot fold
    norm_affine: bool = False  # also fold the scale and shift of LayerNorm and its like
    force_eval: bool = False  # turn layers in training mode into their inference form
    simplify: bool = False  # run onnxsim first
    keep_initializer_inputs: bool = False  # rely on no ONNX weight that a caller may override
    opset: int | None = None  # convert an ONNX model to this opset first
    spared: frozenset[str] = frozenset()
    """Exact names that are kept too. `inspect` puts here the layers that would stop a fold."""
    _matched: set[str] = field(default_factory=set, repr=False, compare=False)
    """The patterns that have matched so far. The user is warned of the others."""

    def __post_init__(self) -> None:
        if self.leftover not in get_args(Leftover):
            raise InputError(f"leftover is {self.leftover!r}. Choose one of {get_args(Leftover)}")
        if self.opset is not None and (type(self.opset) is not int or self.opset < 1):
            raise InputError(f"opset is {self.opset!r}. Give a whole number such as 14")

    def keeps(self, *names: str) -> bool:
        """Whether a `keep` pattern protects a layer that goes by any of these names."""
        hits = [
            pattern
            for pattern in self.keep
            if any(name == pattern or fnmatchcase(name, pattern) for name in names)
        ]
        self._matched.update(hits)
        return bool(hits) or not self.spared.isdisjoint(names)

    def for_planner(self, can_merge: "MergeFilter") -> "PlanOptions":
        """The options for the planner, which decides on the folds of both frameworks.

        `can_merge` says which merges the adapter can write. With `leftover`, a BatchNorm is folded
        whole or not at all, because the adapter will rewrite what stays as a whole.
        """
        from bnfold.core.planner import PlanOptions  # numpy would slow the start of every command

        return PlanOptions(
            can_merge if self.merge else None, self.norm_affine, whole_norms=self.leftover != "keep"
        )

    @property
    def unmatched_notes(self) -> list[str]:
        """A sentence for each `keep` pattern that `keeps` has not seen match."""
        return [
            f"The keep pattern '{each}' matches nothing."
            for each in self.keep
            if each not in self._matched
        ]


@dataclass(frozen=True)
class RunOptions:
    """How to run models, for verifying and timing."""

    inputs: Any = None
    """Real data: a path to a .npy or .npz file, one array, or arrays by input name."""
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By input name; the empty name stands for the only input."""
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    provider: str | None = None
    progress: Progress = lambda _step: None
    """Is called with the name of each step as it starts, such as "Verifying"."""
    threads: int = 1
    """How many threads each model is timed on."""

    def __post_init__(self) -> None:
        for name, number in ("seed", self.seed), ("rtol", self.rtol), ("atol", self.atol):
            if number is not None and not 0 <= number < math.inf:
                raise InputError(f"{name} is {number}. Give a finite number that is not negative")
        if type(self.threads) is not int or not 1 <= self.threads <= MAX_THREADS:
            raise InputError(
                f"threads is {self.threads!r}. Give a whole number from 1 to {MAX_THREADS}"
            )
        if not isinstance(self.input_shapes, Mapping):
            raise InputError('input_shapes holds shapes by name. Write {"NAME": (1, 3, 224, 224)}')
        if not isinstance(self.provider, str | None):
            raise InputError('provider is one name. Write provider="CPUExecutionProvider"')
