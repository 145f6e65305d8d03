"""The result types. Their fields are the JSON fields, so they are public: add, but never rename or remove."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

SCHEMA_VERSION = 1
NAMES_SHOWN = 3

Verdict = Literal["passed", "failed", "could-not-check"]
NormKind = Literal["BatchNorm", "LayerNorm", "InstanceNorm", "GroupNorm", "RMSNorm"]
Action = Literal["fold", "keep", "refuse", "unknown", "fold-affine", "rewrite"]


def some(names: Sequence[str], most: int | None = NAMES_SHOWN) -> str:
    shown = names[:most]
    return ", ".join(shown) + (
        f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
    )


def counted(count: int, noun: str, plural: str = "") -> str:
    """A number with its noun: "1 layer" or "2 layers". Give `plural` unless it just adds an s."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


@dataclass(frozen=True, kw_only=True)
class _Record:
    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Finding(_Record):
    code: str
    severity: Literal["warning", "note"] = "warning"
    layer: str
    message: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class FoldedLayer(_Record):
    name: str
    kind: str
    category: Literal["batch-norm", "norm-affine", "constant"]
    method: str
    into: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class KeptLayer(_Record):
    name: str
    kind: str
    category: Literal["batch-norm", "norm-affine", "constant"]
    reason: str
    blocker: str
    detail: str
    hint: str
    rewritable: bool = False
    """Whether `leftover` would spell this BatchNorm with other operators."""


@dataclass(frozen=True, kw_only=True)
class MergedLayer(_Record):
    name: str
    replaced: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Count(_Record):
    before: int
    after: int


@dataclass(frozen=True, kw_only=True)
class TensorError(_Record):
    """One tensor's worst difference over all inputs. Both numbers are shares of its largest value."""

    name: str
    error: float | None
    """None if the difference is not a number: a NaN, or another shape or type."""
    tolerance: float
    is_output: bool
    fold: str | None


@dataclass(frozen=True, kw_only=True)
class Verification(_Record):
    verdict: Verdict
    message: str
    worst: TensorError | None = None
    """The first tensor that failed, or else the one with the largest error that passed."""
    samples: int = 0
    tensors: tuple[TensorError, ...] = ()
    """In the order they are computed."""
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict == "passed"


@dataclass(frozen=True, kw_only=True)
class Timing(_Record):
    setting: str
    before_ms: float
    after_ms: float
    speedup: float
    interval: tuple[float, float]
    """The 95% confidence interval of the speedup."""
    verdict: Literal["faster", "slower", "no measurable change", "inconclusive"]
    reason: str | None = None
    """Why the verdict is "inconclusive", and what to do about it."""
    before_runs_ms: tuple[float, ...]
    after_runs_ms: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Report(_Record):
    framework: Literal["onnx", "torch"]
    batch_norms: Count
    layers: Count
    """Convolutions and linear layers."""
    operators: Count
    multiplications: Count | None = None
    """In the layers with stored weights. None if they depend on a dynamic size or a subgraph."""
    folded: tuple[FoldedLayer, ...] = ()
    kept: tuple[KeptLayer, ...] = ()
    rewritten: tuple[KeptLayer, ...] = ()
    """BatchNorms that could not be folded and were spelled with other operators."""
    merged: tuple[MergedLayer, ...] = ()
    removed_inputs: tuple[str, ...] = ()
    verification: Verification | None = None
    timings: tuple[Timing, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class NormLayer(_Record):
    name: str
    kind: NormKind
    spelling: str
    """The operator or class, or "written out"."""
    axes: tuple[int, ...] | None
    """The axes that it averages over. Negative, or None, if the input's rank is not known."""
    groups: int | None
    statistics: Literal["frozen", "input"]
    trainable: int
    stored: int
    action: Action
    """What `fold` would do."""
    reason: str | None
    detail: str


@dataclass(frozen=True, kw_only=True)
class Inspection(_Record):
    framework: Literal["onnx", "torch"]
    layers: tuple[NormLayer, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "warning")
