"""Reach a verdict on whether two models computed the same tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT32, Precision
from bnfold.report.types import TensorError, Verification
from bnfold.verification.measure import Measurement, Tolerance, severity

_STEPWISE_STRICTNESS = 4
_MOST_TIPPED = (
    0.1  # the share of an output's labels that may flip, for the rest to count as evidence
)
MAX_DRIFT = 10
"""The largest error allowed, as a multiple of the tolerance, even if rounding is the cause."""


@dataclass(frozen=True, slots=True)
class Probe:
    """A tensor to compare."""

    name: str
    precision: Precision = FLOAT32
    """The coarsest type that it was computed through."""
    is_output: bool = False
    fold: str | None = None
    """The fold that ends in this tensor."""
    is_decision: bool = False
    """The result of a step such as argmax, whose inputs are probes too: rounding can tip it at a tie."""
    after: frozenset[str] = frozenset()
    """The decisions that it depends on."""
    required: bool = True
    """Whether a pass needs it to agree on at least one input, even behind a tipped decision."""
    repeats: str | None = None
    """The probe that this one checks again in another way, so that it is not counted twice."""
    reads: tuple[str, ...] = ()
    """A decision's inputs. It is excused only if they agree part by part."""
    is_fixed: bool = False
    """Whether it is independent of the inputs' values, as a shape is. It then counts as evidence though constant."""

    def for_one_step(self) -> "Probe":
        """The same probe with a smaller tolerance, for a run in which rounding has not accumulated."""
        return replace(
            self, precision=replace(self.precision, rtol=self.precision.rtol / _STEPWISE_STRICTNESS)
        )


def could_not_check(why: str) -> Verification:
    return Verification(verdict="could-not-check", message=why)


class Comparison:
    """Collects the errors of two models, one input at a time. `probes` come in the order they are computed."""

    def __init__(
        self,
        probes: Sequence[Probe],
        rtol: float | None = None,
        atol: float | None = None,
        by_parts: Collection[str] = (),
        inputs_vary: bool = False,
    ) -> None:
        """In the tensors named in `by_parts`, each part is also judged against its own scale."""
        self._probes, self._rtol, self._atol = {probe.name: probe for probe in probes}, rtol, atol
        self._by_parts = set(by_parts)
        self.needs_change = inputs_vary and not any(probe.fold for probe in probes)
        """Whether evidence must change with the input. Not after a fold, whose edits are compared where they end."""
        self._worst: dict[str, TensorError] = {}
        self._failure: tuple[TensorError, str] | None = None
        self._tipped: dict[str, None] = {}
        self._not_finite: str | None = None
        self._faint: set[str] = set()
        self._agreed: set[str] = set()
        self._proven: set[str] = set()
        self._previous: dict[str, Array] = {}
        self._vouched: dict[str, None] = {}
        self._samples = 0
        self.drift = 0.0
        """The worst error of any whole tensor, in tolerances."""

    def add(
        self,
        expected: Mapping[str, Array],
        actual: Mapping[str, Array],
        exact: Mapping[str, Array] | None = None,
    ) -> None:
        """Probes missing from `expected` did not run on this input.

        `exact` holds the original's tensors with less rounding. It is as good to agree with those.
        """
        self._samples += 1
        tipped: set[str] = set()
        for probe in self._probes.values():
            if probe.name not in expected:
                continue
            reference = expected[probe.name]
            if reference.dtype.kind == "f" and np.isnan(reference.max(initial=0)):
                self._not_finite = self._not_finite or probe.name
                continue
            whole, measured = self._measure(
                probe, expected, actual, exact or {}, probe.name in self._by_parts
            )
            is_excused = not tipped.isdisjoint(probe.after)
            if measured.problem and probe.is_decision and not is_excused:
                for source in (self._probes[name] for name in probe.reads if name in self._probes):
                    self._keep(
                        source, self._measure(source, expected, actual, exact or {}, True)[1]
                    )
            if measured.problem and (probe.is_decision or is_excused):
                if probe.is_decision:
                    tipped.add(probe.name)
                    self._tipped[probe.name] = None
                if (
                    reference.dtype.kind != "f"
                    and measured.error is not None
                    and measured.error <= _MOST_TIPPED
                ):
                    self._agreed.add(probe.name)
                    if (
                        probe.is_decision
                    ):  # what follows it could hide a fault among the tipped labels
                        self._weigh(probe, replace(measured, problem=None), reference)
                continue
            self.drift = max(self.drift, whole.severity)
            self._keep(probe, measured)
            self._agreed.add(probe.name)
            self._weigh(probe, measured, reference)

    def _weigh(self, probe: Probe, measured: Measurement, reference: Array) -> None:
        """Note whether this is evidence for an output."""
        name = probe.repeats or probe.name
        if not probe.is_output or measured.problem or name in self._proven:
            return
        tolerance, previous = self._tolerance(probe), self._previous.get(probe.name)
        self._previous[probe.name] = reference
        has_changed = previous is not None and tolerance.follows_input(
            measured, reference, previous
        )
        if (
            reference.dtype.kind != "f" and has_changed
        ):  # labels that are all one may be another on the next input
            self._proven.add(name)
        if probe.is_fixed or (
            (has_changed or not self.needs_change) and tolerance.is_evidence(measured, reference)
        ):
            self._proven.add(name)

    def _tolerance(self, probe: Probe) -> Tolerance:
        rtol = probe.precision.rtol if self._rtol is None else self._rtol
        return Tolerance(probe.precision, rtol, self._atol, is_linear=bool(probe.fold))

    def _measure(
        self,
        probe: Probe,
        expected: Mapping[str, Array],
        actual: Mapping[str, Array],
        exact: Mapping[str, Array],
        by_parts: bool,
    ) -> tuple[Measurement, Measurement]:
        """Measure a tensor twice: as a whole, and part by part."""
        tolerance, result = self._tolerance(probe), actual.get(probe.name)
        reference, other = expected[probe.name], exact.get(probe.name)
        whole = tolerance.whole(reference, result)
        if other is not None and (
            other.shape != reference.shape or not np.isfinite(other[np.isfinite(reference)]).all()
        ):
            other = None
        if (
            whole.problem
            and other is not None
            and (nearer := tolerance.whole(other, result)).severity < whole.severity
        ):
            whole, reference, other = nearer, other, reference
        if result is None or not by_parts:
            return whole, whole
        return whole, tolerance.parts(whole, reference, result, other)

    def _keep(self, probe: Probe, measured: Measurement) -> None:
        name = probe.name
        result = TensorError(
            name=name,
            error=measured.error,
            tolerance=measured.tolerance,
            is_output=probe.is_output,
            fold=probe.fold,
        )
        if measured.is_faint:
            self._faint.add(name)
        if name not in self._worst or measured.severity > _severity(self._worst[name]):
            self._worst[name] = result
        if measured.problem and self._failure is None:
            self._failure = result, measured.problem

    def has_tipped(self, among: Collection[str] | None = None) -> bool:
        return any(among is None or name in among for name in self._tipped)

    def unproven(self) -> list[str]:
        """The outputs for which there is no evidence so far."""
        outputs = (
            probe.name for probe in self._probes.values() if probe.is_output and not probe.repeats
        )
        return [name for name in outputs if name not in self._proven and name not in self._vouched]

    def can_stand_in(
        self,
        name: str,
        expected: Mapping[str, Array],
        actual: Mapping[str, Array],
        other: Mapping[str, Array],
    ) -> bool:
        """Whether this tensor agrees, and would have shown a fault. It must differ from its value in `other`."""
        if (probe := self._probes.get(name)) is None:
            return False
        return self._tolerance(probe).agrees_in_evidence(
            expected[name], actual.get(name), other.get(name)
        )

    def vouch(self, output: str) -> None:
        """Count an output as proven, since both models compute it alike from tensors that agree."""
        self._vouched[output] = None

    def result(self, notes: Sequence[str] = ()) -> Verification:
        tensors = tuple(self._worst[name] for name in self._probes if name in self._worst)
        if self._tipped:
            names = ", ".join(f"'{name}'" for name in list(self._tipped)[:3])
            notes = [
                *notes,
                f"Rounding tipped a near tie in {names}; what follows it may differ on that input.",
            ]
        found = Verification(
            verdict="failed", message="", samples=self._samples, tensors=tensors, notes=tuple(notes)
        )
        if self._failure:
            worst, problem = self._failure
            at_fault = f"the fold of '{worst.fold}' is at fault: " if worst.fold else ""
            message = (
                f"{at_fault}{'output' if worst.is_output else 'tensor'} '{worst.name}' {problem}"
            )
            return replace(found, message=message, worst=worst)
        if why := self._gap_in_evidence():
            advice = "Give real data with --inputs, or as the example. If no data changes that, fold with --no-verify"
            return replace(
                found, verdict="could-not-check", message=f"{why}. {advice} (verify=False)"
            )
        # Tensors that are all but zero pass on the absolute allowance, and their relative error says nothing.
        telling = [tensor for tensor in tensors if tensor.name not in self._faint]
        worst = max(telling or tensors, key=_severity)
        if vouched := [name for name in self._vouched if name not in self._proven]:
            notes = [
                *notes,
                f"The output '{vouched[0]}' shows little on the inputs tried. Inner tensors carry the evidence: "
                "they agree, and the models are the same from there on.",
            ]
        counted = [
            probe
            for probe in self._probes.values()
            if probe.name in self._agreed and not probe.repeats
        ]
        outputs = sum(probe.is_output for probe in counted)
        message = (
            f"{outputs} output(s) and {len(counted) - outputs} inner tensor(s) agree on {self._samples} input(s); "
            f"worst error {worst.error:.1e}, tolerance {worst.tolerance:.1e}"
        )
        return replace(found, verdict="passed", message=message, worst=worst, notes=tuple(notes))

    def _gap_in_evidence(self) -> str | None:
        if self._not_finite:
            return f"the original model gives NaN in '{self._not_finite}' on the inputs tried"
        unproven = self.unproven()
        for probe in self._probes.values():
            is_needed = (
                probe.required and (probe.is_output or not probe.is_decision)
            ) or probe.name in unproven
            if is_needed and probe.name not in self._agreed:
                cause = (
                    ""
                    if probe.after.isdisjoint(self._tipped)
                    else ", as it follows a near tie that tipped"
                )
                return f"'{probe.name}' could not be compared on any of the inputs tried{cause}"
        for name in unproven:
            if not self._probes[name].after.isdisjoint(self._tipped):
                return f"the output '{name}' follows a near tie that tipped, and the models differ from there on"
            return f"the output '{name}' is empty, nearly constant or near zero on the inputs tried, and may hide a fault"
        return None if self._worst else "the models give nothing to compare"


def _severity(tensor: TensorError) -> float:
    return severity(tensor.error, tensor.tolerance)
