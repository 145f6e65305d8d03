"""Make the result of `bnfold inspect`, from what an adapter has found out about a model.

An adapter, the ONNX or PyTorch half of bnfold, lists the model's norms. It also folds them into the
neighbouring layers, as a trial that is never verified or saved. This module matches each norm with
its entry in the trial's report, to say what `fold` would do with it, and adds the findings about
its statistics. `fold` refuses a whole model if one layer is in training mode or has invalid
statistics. The trial leaves such a layer alone, so that the others get an answer.

A `Norm` is `frozen` if it normalises with stored numbers, and `is_arithmetic` if it is a BatchNorm
that runs as a plain Mul and Add. An entry's `category` is "batch-norm", "norm-affine" for the γ
and β of another kind of norm, or "constant" for any other arithmetic with a constant.
"""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from bnfold.inspection.diagnosis import FEWEST_VALUES, diagnose, diagnose_range, invalid_channels
from bnfold.inspection.norms import Norm
from bnfold.options import FoldOptions
from bnfold.report.types import (
    Action,
    Finding,
    FoldedLayer,
    Inspection,
    KeptLayer,
    NormLayer,
    Report,
    counted,
)
from bnfold.report.weights import WeightRange

_INPUT_STATISTICS = "its statistics come from its input, so the layer stays"
_REFUSED = "fold refuses this model as it is. It would treat the other layers as listed."
_NOT_RUN = "it takes an example input to see what the layer is connected to"

_ReportEntry = FoldedLayer | KeptLayer


def trial_options(
    options: FoldOptions, norms: Iterable[Norm], in_training: Iterable[Finding] = ()
) -> FoldOptions:
    """The options for the trial fold: they also keep the layers that `fold` would refuse."""
    names = [finding.layer for finding in in_training]
    names += [norm.name for norm in norms if _is_refused(norm)]
    # `keep` holds glob patterns, and `spared` exact names. Adapters consult neither if `keep` is
    # empty, so it then gets one of the names.
    keep = options.keep or [glob.escape(name) for name in names[:1]]
    return replace(options, keep=keep, spared=frozenset(names))


def _is_refused(norm: Norm) -> bool:
    """Whether `fold` would refuse the model for this norm. A Mul and Add with a NaN just stays."""
    has_statistics = norm.statistics is not None and not norm.is_arithmetic
    return norm.is_training or (has_statistics and bool(invalid_channels(norm)))


@dataclass
class Inspected:
    """What an adapter found out about a model. `inspection` turns it into the public result."""

    framework: Literal["onnx", "torch"]
    norms: list[Norm]
    mode_findings: list[Finding]
    """The findings about layers in training mode."""
    protected: set[str]
    """The layers that the user named in `keep`. They get no finding."""
    report: Report | None = None
    """The report of the trial fold. None if the model could not be run."""
    ranges: Sequence[WeightRange] = ()
    """The ranges of each rescaled layer's weights. A wide spread harms per-tensor quantization."""
    was_measured: bool = False
    """Whether the model was run on the user's data."""
    notes: list[str] = field(default_factory=list)

    def inspection(self) -> Inspection:
        findings = list(self.mode_findings)
        findings += [finding for norm in self.norms for finding in diagnose(norm)]
        findings += [finding for weights in self.ranges for finding in diagnose_range(weights)]
        findings = [finding for finding in findings if finding.layer not in self.protected]
        findings.sort(key=lambda finding: finding.severity != "warning")

        listed: list[_ReportEntry] = []
        if self.report:
            listed = [*self.report.folded, *self.report.kept, *self.report.rewritten]
        entries = {entry.name: entry for entry in listed if entry.category != "constant"}
        # The option `leftover` writes the BatchNorms that cannot be folded as other operators.
        rewritten = {entry.name for entry in self.report.rewritten} if self.report else set()
        layers = tuple(self._layer(norm, entries, rewritten) for norm in self.norms)

        notes = list(self.notes)
        in_training = any(finding.code == "training-mode" for finding in findings)
        if in_training or any(layer.action == "refuse" for layer in layers):
            notes.append(_REFUSED)
        if self.was_measured:
            notes += self._unmeasured_notes()
        return Inspection(
            framework=self.framework, layers=layers, findings=tuple(findings), notes=tuple(notes)
        )

    def _layer(
        self, norm: Norm, entries: dict[str, _ReportEntry], rewritten: set[str]
    ) -> NormLayer:
        names = (norm.name, *norm.aliases)
        entry = next((entries[name] for name in names if name in entries), None)
        if norm.is_flattened and entry and entry.category == "batch-norm":
            entry = None  # this is a LayerNorm, which tf2onnx wrote as a BatchNormalization
        action, reason, detail = self._action(norm, entry)
        return NormLayer(
            name=norm.name,
            kind=norm.kind,
            spelling=norm.spelling,
            axes=norm.axes,
            groups=norm.groups,
            statistics="frozen" if norm.frozen else "input",
            trainable=norm.trainable,
            stored=norm.stored,
            action="rewrite" if norm.name in rewritten else action,
            reason=reason,
            detail=detail,
        )

    def _action(self, norm: Norm, entry: _ReportEntry | None) -> tuple[Action, str | None, str]:
        """What a fold would do with the norm, the code of its reason, and a sentence."""
        problem = invalid_channels(norm)
        if _is_refused(norm) and norm.name not in self.protected:
            if problem and not norm.is_training:
                return "refuse", "invalid-statistics", problem
            return "refuse", "training-mode", "it is in training mode"
        if isinstance(entry, FoldedLayer):
            into = ", ".join(entry.into) or "nothing (it is the identity)"
            if entry.category == "norm-affine":
                detail = f"{_INPUT_STATISTICS}; its scale and shift go into {into}"
                return "fold-affine", None, detail
            return "fold", None, f"{entry.method} into {into}"
        if norm.is_arithmetic and problem:
            return "keep", "invalid-statistics", problem
        if entry is not None:
            detail = f"{entry.detail}. {entry.hint}"
            if entry.category == "norm-affine":
                detail = f"{_INPUT_STATISTICS}, and so do its scale and shift: {detail}"
            return "keep", entry.reason, detail
        if not norm.frozen:
            reason = "batch-statistics" if norm.kind == "BatchNorm" else "input-statistics"
            return "keep", reason, _INPUT_STATISTICS
        if self.report is None:
            return "unknown", None, _NOT_RUN
        return "keep", "not-recognised", "fold does not take these operators for a BatchNorm"

    def _unmeasured_notes(self) -> list[str]:
        """A note for each cause why statistics were not compared with the user's data."""
        operators = [norm for norm in self.norms if not norm.is_arithmetic]
        seen = [norm.statistics.measured for norm in operators if norm.statistics]
        too_few = f"did not run, lay in a subgraph, or saw under {FEWEST_VALUES} values a channel"
        counts = {
            too_few: sum(moments.count < FEWEST_VALUES for moments in seen),
            "got NaN or infinity": sum(not moments.is_finite for moments in seen),
            "ran as plain arithmetic": len(self.norms) - len(operators),
        }
        return [
            f"{counted(count, 'layer')} {cause}, and could not be compared with the data."
            for cause, count in counts.items()
            if count
        ]
