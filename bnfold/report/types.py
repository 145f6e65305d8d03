"""The result types. Their fields are public, as Python and as JSON: add, but never rename."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

SCHEMA_VERSION = 1
NAMES_SHOWN = 3

Verdict = Literal["passed", "failed", "could-not-check"]
Category = Literal["batch-norm", "norm-affine", "constant"]
NormKind = Literal["BatchNorm", "LayerNorm", "InstanceNorm", "GroupNorm", "RMSNorm"]
Action = Literal["fold", "keep", "refuse", "unknown", "fold-affine", "rewrite"]


def some(names: Sequence[str], most: int | None = NAMES_SHOWN) -> str:
    """The first few names, as in "a, b, c and 2 more"."""
    shown = names[:most]
    if len(shown) == len(names):
        return ", ".join(names)
    return f"{', '.join(shown)} and {len(names) - len(shown):,} more"


def counted(count: int, noun: str, plural: str = "") -> str:
    """A number with its noun: "1 layer" or "2 layers". Give `plural` unless it just adds an s."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


@dataclass(frozen=True, kw_only=True)
class _Record:
    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain values, ready for `json.dumps`."""
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Finding(_Record):
    """Something that is wrong with a layer, or worth knowing about it.

    Attributes:
        code: A stable name for the kind of finding, such as "training-mode".
        severity: "warning" or "note". Only a warning makes a command exit with status 1.
        layer: The node or module.
        message: What was found.
        remedy: What to do about it.

    Example:
        for finding in bnfold.inspect("model.onnx").findings:
            print(finding.code, finding.layer, finding.remedy)
    """

    code: str
    severity: Literal["warning", "note"] = "warning"
    layer: str
    message: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class FoldedLayer(_Record):
    """A scale and shift that went into other layers.

    Attributes:
        name: The node or module.
        kind: Its operator or class.
        category: "batch-norm"; "norm-affine" for another norm's scale and shift; or "constant" for
            plain arithmetic with a constant.
        method: "backward", "forward", "split" (scale one way, shift the other), "merge", "scale"
            (an Add stays) or "cancelled" (a bias that a norm subtracts again).
        into: The layers that took it.
    """

    name: str
    kind: str
    category: Category
    method: str
    into: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class KeptLayer(_Record):
    """A scale and shift that could not be folded.

    Attributes:
        name, kind, category: As in `FoldedLayer`.
        reason: A stable code, such as "zero-padding". docs/folding.md explains each.
        blocker: The node, module or tensor that is in the way.
        detail: What is in the way, backward and forward.
        hint: What would help.
        rewritable: Whether `leftover` can write this BatchNorm as other operators.
    """

    name: str
    kind: str
    category: Category
    reason: str
    blocker: str
    detail: str
    hint: str
    rewritable: bool = False


@dataclass(frozen=True, kw_only=True)
class MergedLayer(_Record):
    """A new layer, by its `name`, and the nodes or modules that it `replaced`."""

    name: str
    replaced: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Count(_Record):
    """A number `before` the fold and `after` it."""

    before: int
    after: int


@dataclass(frozen=True, kw_only=True)
class TensorError(_Record):
    """The worst difference between two models in one tensor.

    Attributes:
        name: The tensor.
        error: The difference, as a share of the largest value. None if it is not a number, because
            of a NaN or another shape or type.
        tolerance: The share that is allowed.
        is_output: Whether the model returns this tensor.
        fold: The change that ends in this tensor, if one does.
    """

    name: str
    error: float | None
    tolerance: float
    is_output: bool
    fold: str | None


@dataclass(frozen=True, kw_only=True)
class Verification(_Record):
    """Whether two models compute the same. It is true only if the verdict is "passed".

    Attributes:
        verdict: "passed", "failed" or "could-not-check".
        message: What agreed, what differs, or why the models could not be compared.
        worst: The first tensor that failed, or else the one with the largest error that passed.
        samples: How many inputs the whole models ran on.
        tensors: Each compared tensor, with its `name`, `error`, `tolerance`, `is_output`, and the
            `fold` that ends in it.
        notes: Further sentences, such as how far the outputs drift.

    Example:
        result = bnfold.verify("model.onnx", "folded.onnx")
        assert result, result.message
    """

    verdict: Verdict
    message: str
    worst: TensorError | None = None
    samples: int = 0
    tensors: tuple[TensorError, ...] = ()
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict == "passed"


@dataclass(frozen=True, kw_only=True)
class Timing(_Record):
    """The latency of two models under one setting of the runtime.

    Attributes:
        setting: The runtime, whether its optimiser was on, and the number of threads.
        before_ms, after_ms: The median time of a call to the first and the second model.
        speedup: The median ratio of their times. Over 1 means that the second is faster.
        interval: The 95% confidence interval of the speed-up.
        verdict: "faster", "slower", "no measurable change" or "inconclusive".
        reason: Why the verdict is "inconclusive", and what to do about it.
        before_runs_ms, after_runs_ms: The time of a call in each round.

    Example:
        for timing in bnfold.bench("model.onnx", "folded.onnx"):
            print(timing.setting, timing.speedup, timing.verdict)
    """

    setting: str
    before_ms: float
    after_ms: float
    speedup: float
    interval: tuple[float, float]
    verdict: Literal["faster", "slower", "no measurable change", "inconclusive"]
    reason: str | None = None
    before_runs_ms: tuple[float, ...]
    after_runs_ms: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Report(_Record):
    """What a fold did. `to_dict()` gives the fields that `--output-format json` prints.

    Attributes:
        framework: "onnx" or "torch".
        changed: False if the model was left as it was.
        batch_norms: How many BatchNorms there are, `before` and `after`.
        layers: The same for convolutions and linear layers, without those that `leftover` wrote.
        operators: The same for all operators.
        multiplications: The same for the multiplications in layers with stored weights, with a
            dynamic batch taken as 1. None if they depend on another dynamic size or a subgraph.
        folded: What went into other layers, each with its `name`, `kind`, `category`, `method`,
            and the layers that it went `into`.
        kept: What stays, each with its `name`, `kind`, `category`, the code of its `reason`, the
            `blocker`, a `detail`, a `hint`, and whether it is `rewritable` by `leftover`.
        rewritten: As `kept`, for the BatchNorms that `leftover` wrote as other operators.
        merged: Each new layer, with its `name` and the nodes that it `replaced`.
        other_changes: A phrase for each further kind of change, such as "rewrote 2 hard-swishes".
        removed_inputs: The ONNX initializers that were also inputs, and are now only constants.
        verification: None if it was switched off, or the model did not change.
        timings: One for each setting of the runtime. Empty if the model was not timed.
        notes, warnings: Sentences for people.

    Example:
        report = bnfold.fold("model.onnx").report
        for layer in report.kept:
            print(layer.name, layer.reason, layer.hint)
    """

    framework: Literal["onnx", "torch"]
    changed: bool = False
    batch_norms: Count
    layers: Count
    operators: Count
    multiplications: Count | None = None
    folded: tuple[FoldedLayer, ...] = ()
    kept: tuple[KeptLayer, ...] = ()
    rewritten: tuple[KeptLayer, ...] = ()
    merged: tuple[MergedLayer, ...] = ()
    other_changes: tuple[str, ...] = ()
    removed_inputs: tuple[str, ...] = ()
    verification: Verification | None = None
    timings: tuple[Timing, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class NormLayer(_Record):
    """One normalisation layer. `Inspection` describes the fields."""

    name: str
    kind: NormKind
    spelling: str
    axes: tuple[int, ...] | None
    groups: int | None
    statistics: Literal["frozen", "input"]
    trainable: int
    stored: int
    action: Action
    reason: str | None
    detail: str


@dataclass(frozen=True, kw_only=True)
class Inspection(_Record):
    """A model's normalisation layers, and what is wrong with their statistics.

    Attributes:
        framework: "onnx" or "torch".
        findings: The warnings, and then the notes. docs/inspect.md explains each code.
        notes: Sentences about what could not be checked.
        layers: One entry for each norm, with these fields:
            name: The node or module. A norm that is written out in plain operators is named after
                the node that divides.
            kind: "BatchNorm", "LayerNorm", "InstanceNorm", "GroupNorm" or "RMSNorm".
            spelling: The operator or class, or "written out".
            axes, groups: What it averages over. The axes are negative, or None, where the rank of
                its input is not known.
            statistics: "frozen", or "input" if it measures each input.
            trainable, stored: How many of its numbers are parameters, and how many are buffers.
            action: What `fold` would do: "fold", "keep", "refuse", or "unknown" without an example.
                The web page of a fold also has "fold-affine" and "rewrite".
            reason, detail: Where it would go, or why not. Beside the codes of a fold there are
                "input-statistics" for the other norms, "not-recognised" for running statistics in
                arithmetic that does not fold, "training-mode" and "invalid-statistics".

    Example:
        inspection = bnfold.inspect("model.onnx")
        assert not inspection.warnings
    """

    framework: Literal["onnx", "torch"]
    layers: tuple[NormLayer, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """The findings whose severity is "warning"."""
        return tuple(finding for finding in self.findings if finding.severity == "warning")
