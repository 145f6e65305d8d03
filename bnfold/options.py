"""The settings that `api` hands to an adapter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

Leftover = Literal["keep", "conv", "affine"]
Progress = Callable[[str], None]


class GivenCalls(NamedTuple):
    """What the user calls a PyTorch model with, as given. An ONNX model has none."""

    args: Any = None
    kwargs: Any = None
    calls: Sequence[Any] = ()


@dataclass(frozen=True)
class FoldOptions:
    keep: Sequence[str] = ()
    merge: bool = True
    leftover: Leftover = "keep"
    norm_affine: bool = False
    force_eval: bool = False
    simplify: bool = False
    keep_initializer_inputs: bool = False
    _matched: set[str] = field(default_factory=set, repr=False, compare=False)

    def keeps(self, *names: str) -> bool:
        """Whether a `keep` pattern protects a layer that goes by any of these names."""
        hits = [pattern for pattern in self.keep if any(n == pattern or fnmatchcase(n, pattern) for n in names)]
        self._matched.update(hits)
        return bool(hits)

    @property
    def unmatched_patterns(self) -> list[str]:
        return [pattern for pattern in self.keep if pattern not in self._matched]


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
