"""Join what an adapter found with what the planner decided."""

import glob
from collections.abc import Sequence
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
)
from bnfold.report.weights import WeightRange

_INPUT_STATISTICS = "its statistics come from its input, so the layer stays"


def also_keeping(options: FoldOptions, names: Sequence[str]) -> FoldOptions:
    """Also keep the named layers, for which `fold` would refuse the model, so that the rest can be planned."""
    keep = options.keep or [
        glob.escape(name) for name in names[:1]
    ]  # adapters skip the search without a pattern
    return replace(options, keep=keep, spared=frozenset(names))


def is_refused(norm: Norm) -> bool:
    """Whether `fold` gives up on a model with this layer."""
    return norm.is_training or (
        norm.stored is not None and not norm.is_arithmetic and bool(invalid_channels(norm))
    )


@dataclass
class Inspected:
    norms: Sequence[Norm]
    framework: Literal["onnx", "torch"]
    report: Report | None = None
    """The report of a planned, unverified fold. None if the model could not be run."""
    ranges: Sequence[WeightRange] = ()
    mode_findings: Sequence[Finding] = ()
    protected: frozenset[str] = frozenset()
    """The layers that the user named in `keep`."""
    measured: bool = False
    notes: list[str] = field(default_factory=list)

    def inspection(self) -> Inspection:
        findings = [
            *self.mode_findings,
            *(finding for norm in self.norms for finding in diagnose(norm)),
        ]
        findings += [finding for weights in self.ranges for finding in diagnose_range(weights)]
        findings = sorted(
            (f for f in findings if f.layer not in self.protected),
            key=lambda f: f.severity != "warning",
        )
        entries: list[FoldedLayer | KeptLayer] = []
        entries += (
            [*self.report.folded, *self.report.kept, *self.report.rewritten] if self.report else []
        )
        fates = {e.name: e for e in entries if e.category != "constant"}
        rewritten = {entry.name for entry in self.report.rewritten} if self.report else set()
        layers = tuple(self._layer(norm, fates, rewritten) for norm in self.norms)
        notes = (*self.notes, *self._notes(layers, findings))
        return Inspection(
            framework=self.framework, layers=layers, findings=tuple(findings), notes=notes
        )

    def _layer(
        self, norm: Norm, fates: dict[str, FoldedLayer | KeptLayer], rewritten: set[str]
    ) -> NormLayer:
        entry = next((fates[name] for name in (norm.name, *norm.aliases) if name in fates), None)
        action, reason, detail = self._fate(norm, entry)
        return NormLayer(
            name=norm.name,
            kind=norm.kind,
            spelling=norm.spelling,
            axes=norm.axes,
            groups=norm.groups,
            statistics="frozen" if norm.frozen else "input",
            trainable=norm.trainable,
            stored=norm.stored_numbers,
            action="rewrite" if norm.name in rewritten else action,
            reason=reason,
            detail=detail,
        )

    def _fate(
        self, norm: Norm, entry: FoldedLayer | KeptLayer | None
    ) -> tuple[Action, str | None, str]:
        if is_refused(norm) and norm.name not in self.protected:
            if norm.is_training:
                return "refuse", "training-mode", "it is in training mode"
            return "refuse", "invalid-statistics", f"it has {invalid_channels(norm)}"
        if (
            norm.is_arithmetic
            and not isinstance(entry, FoldedLayer)
            and (problem := invalid_channels(norm))
        ):
            return "keep", "invalid-statistics", f"it has {problem}"
        if isinstance(entry, FoldedLayer):
            into = ", ".join(entry.into) or "nothing (it is the identity)"
            if entry.category == "norm-affine":
                return (
                    "fold-affine",
                    None,
                    f"{_INPUT_STATISTICS}; its scale and shift go into {into}",
                )
            return "fold", None, f"{entry.method} into {into}"
        if entry is not None and not (norm.is_flattened and entry.category == "batch-norm"):
            lead = (
                f"{_INPUT_STATISTICS}, and so do its scale and shift: "
                if entry.category == "norm-affine"
                else ""
            )
            return "keep", entry.reason, f"{lead}{entry.detail}. {entry.hint}"
        if not norm.frozen:
            return (
                "keep",
                "batch-statistics" if norm.kind == "BatchNorm" else "input-statistics",
                _INPUT_STATISTICS,
            )
        if self.report is None:
            return (
                "unknown",
                None,
                "it takes an example input to see what the layer is connected to",
            )
        return "keep", "not-recognised", "fold does not take these operators for a BatchNorm"

    def _notes(self, layers: Sequence[NormLayer], findings: Sequence[Finding]) -> list[str]:
        notes = []
        if any(layer.action == "refuse" for layer in layers) or any(
            f.code == "training-mode" for f in findings
        ):
            notes.append(
                "fold refuses this model as it is. It would treat the other layers as listed."
            )
        if not self.measured:
            return notes
        seen = [
            norm.stored.measured
            for norm in self.norms
            if norm.stored is not None and not norm.is_arithmetic
        ]
        if few := sum(moments.count < FEWEST_VALUES for moments in seen):
            notes.append(
                f"{few} layer(s) were not compared with the data: they did not run, lie in a subgraph, "
                f"or saw fewer than {FEWEST_VALUES} values for each channel."
            )
        if broken := sum(not moments.is_finite for moments in seen):
            notes.append(
                f"{broken} layer(s) were not compared with the data, which reaches them as NaN or infinity."
            )
        if merged := sum(norm.is_arithmetic for norm in self.norms):
            notes.append(
                f"{merged} BatchNorm(s) run as plain arithmetic, and were not compared with the data."
            )
        return notes
