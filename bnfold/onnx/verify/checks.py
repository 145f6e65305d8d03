"""Verify one ONNX model against another."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from bnfold.core.arrays import Array
from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.run.runtime import CannotRun, Session, seeded
from bnfold.onnx.run.samples import (
    LOAD_HINT,
    Sample,
    interface_difference,
    reference_samples,
    typed_scope,
)
from bnfold.onnx.verify import quantized
from bnfold.onnx.verify.probes import QUANTIZERS, choose_probes
from bnfold.onnx.verify.stepwise import cut, evened
from bnfold.onnx.verify.tails import Tails
from bnfold.onnx.verify.widening import nudged, widened
from bnfold.options import RunOptions
from bnfold.report.types import Verification
from bnfold.verification.compare import MAX_DRIFT, Comparison, Probe, could_not_check

_BY_CHANNEL = " (by channel)"
_DEAD_CHANNEL = (
    1e-12  # a channel this quiet may have owed its whole value to weights that became zero
)


def compare(
    first: Model,
    second: Model,
    options: RunOptions,
    edges: Mapping[str, str] | None = None,
    notes: Sequence[str] = (),
    zeroed: bool = False,
) -> Verification:
    """Compare two models, loading one at a time. Pass `edges` if `second` is a fold of `first`.

    `zeroed` says that it lost negligible weights, so that its dead channels differ.
    """
    roots = typed_scope(first), typed_scope(second)
    if problem := interface_difference(*roots):
        return Verification(verdict="failed", message=problem)
    probes = choose_probes(*roots, edges)
    names = [probe.name for probe in probes]
    try:
        samples = reference_samples(first, roots[0], names, options)
    except CannotRun as error:
        return could_not_check(str(error))
    models = seeded(first, roots[0]) or first, seeded(second, roots[1]) or second
    remarks = [
        *notes,
        *_unseen_edges(edges or {}, probes),
        *_narrow_inputs(roots[0], samples, options),
    ]
    tails, roundings = Tails((first, second), roots), quantized.bias_roundings(*roots, second)
    judge = _Judge(
        *models, probes, samples, options, tails, remarks, _DEAD_CHANNEL if zeroed else 0, roundings
    )
    try:
        whole = judge.run(probes)
    except CannotRun as error:
        if edges is None:
            return could_not_check(
                f"ONNX Runtime cannot run the second model: {error}. {LOAD_HINT}"
            )
        return Verification(
            verdict="failed", message=f"the original runs and the folded model does not: {error}"
        )
    result = whole.result(remarks)
    quantizers = {
        p.name
        for p in probes
        if p.is_decision and not p.is_fixed and roots[0].producers[p.name].kind in QUANTIZERS
    }
    with suppress(CannotRun):
        has_tipped = whole.has_tipped(quantizers) and whole.drift <= MAX_DRIFT
        if options.rtol is None and (has_tipped or (roundings and result.verdict == "failed")):
            result = judge.step_by_step()
        elif options.rtol is None and not result:
            result = next(filter(None, judge.second_opinions(whole, is_fold=bool(edges))), result)
    del judge, samples
    if result.verdict == "could-not-check" and edges is not None and whole.unproven():
        return (
            compare(first, second, options, None, notes) or result
        )  # they may meet again where no fold ends
    if result and (quantizers or roundings) and edges != {}:
        return replace(
            result, notes=(*result.notes, *quantized.drift_notes(models, roots[0], options))
        )
    return result


@dataclass
class _Judge:
    first: Model
    second: Model
    probes: Sequence[Probe]
    samples: Sequence[Sample]
    options: RunOptions
    tails: Tails
    notes: Sequence[str]
    negligible: float
    roundings: Mapping[str, Array]

    def run(
        self, probes: Sequence[Probe], cuts: Sequence[str] = (), with_wider: bool = False
    ) -> Comparison:
        """Run the second model, which starts anew from the first's tensors at `cuts`."""
        by_parts = [*(probe.name for probe in probes if probe.is_output), *cuts]
        comparison = Comparison(
            probes, self.options.rtol, self.options.atol, by_parts, len(self.samples) > 1
        )
        wider = (
            list(self._tensors(self.first, cuts, widen=True))
            if with_wider
            else [{} for _ in self.samples]
        )
        previous = self.samples[-1][1]
        for (_, stored), actual, exact in zip(
            self.samples, self._tensors(self.second, cuts), wider, strict=True
        ):
            expected, actual = (
                dict(stored),
                quantized.without_rounding(actual, stored, self.roundings),
            )
            for name in cuts:
                for other in filter(None, (actual, exact)):
                    expected[name + _BY_CHANNEL], other[name + _BY_CHANNEL] = evened(
                        expected[name], other[name], self.negligible
                    )
            comparison.add(expected, actual, exact)
            agrees = partial(comparison.can_stand_in, expected=expected, actual=actual, other={})
            follows_input = partial(agrees, other=previous) if comparison.needs_change else agrees
            for name in comparison.unproven():
                if self.tails.are_same(name, follows_input, agrees, expected, actual):
                    comparison.vouch(name)
            previous = stored
        return comparison

    def _tensors(
        self, model: Model, cuts: Sequence[str], widen: bool = False
    ) -> Iterator[dict[str, Array]]:
        model, computed = (
            cut(model, {name: self.samples[0][1][name] for name in cuts}) if cuts else (model, {})
        )
        names = {probe.name: computed.get(probe.name, probe.name) for probe in self.probes}
        session = Session(
            widened(model) if widen else model, self.options.provider, expose=[*names.values()]
        )
        for inputs, expected in self.samples:
            feed = inputs | {name: expected[name] for name in computed}
            found = session.tensors(nudged(feed) if widen else feed)
            yield {name: found[new] for name, new in names.items()}

    def _each_step(self, with_wider: bool = False) -> Comparison:
        """Start anew from the original's value at each inner probe, so that no rounding adds up."""
        inner = [probe for probe in self.probes if not probe.is_output]
        strict = [probe.for_one_step() for probe in self.probes]
        strict += [
            replace(probe, name=probe.name + _BY_CHANNEL, repeats=probe.name) for probe in inner
        ]
        return self.run(strict, [probe.name for probe in inner], with_wider)

    def step_by_step(self) -> Verification:
        """The verdict where a quantizer has tipped or a bias was rounded. Either moves all that follows it."""
        notes = [
            *self.notes,
            "Each step between quantizers was checked from the original's own tensors.",
        ]
        result = self._each_step().result(notes)
        return (
            result if result.verdict != "failed" else self._each_step(with_wider=True).result(notes)
        )

    def second_opinions(self, whole: Comparison, is_fold: bool) -> Iterator[Verification]:
        """Check again in ways that excuse rounding, which grows with depth and can tip a near tie."""
        missed = whole.result()
        can_cut = (
            is_fold
            and whole.drift <= MAX_DRIFT
            and not all(probe.is_output for probe in self.probes)
        )
        note = f"Each fold was checked from the original's tensors. Run as a whole, rounding adds up: {missed.message}."
        if missed.verdict != "failed":
            note = "Each fold was checked from the original's tensors, since rounding tips a near tie before it."
        if can_cut and (missed.verdict == "failed" or whole.has_tipped()):
            yield self._each_step().result([*self.notes, note])
        if (
            missed.verdict == "failed"
            and missed.worst is not None
            and missed.worst.error is not None
        ):
            own = f"The original's own rounding explains a miss: {missed.message}. It was run in wider types to see that."
            yield self.run(self.probes, with_wider=True).result([*self.notes, own])
            if can_cut:
                yield self._each_step(with_wider=True).result([*self.notes, note])


def _narrow_inputs(root: Scope, samples: Sequence[Sample], options: RunOptions) -> list[str]:
    for name in samples[0][0] if options.inputs is None and not options.input_shapes else ():
        free = [
            axis
            for axis, size in enumerate(root.type_of(name).shape or ())
            if axis > 1 and not isinstance(size, int)
        ]
        if free and all(feed[name].shape[axis] == 1 for feed, _ in samples for axis in free):
            return [
                f"'{name}' ran only with sizes of 1, which leaves most of a kernel unchecked. Give --input-shape."
            ]
    return []


def _unseen_edges(edges: Mapping[str, str], probes: Sequence[Probe]) -> list[str]:
    hidden = set(edges.values()).difference(probe.fold for probe in probes)
    return (
        [f"{len(hidden)} fold(s) end in a tensor that cannot be read, and were checked further on."]
        if hidden
        else []
    )


def output_movement(first: Model, second: Model, options: RunOptions) -> float | None:
    """The largest difference between two models' outputs, as a share of the first's largest value."""
    result = compare(first, second, replace(options, rtol=0, atol=0), edges={})
    return max(
        (
            tensor.error
            for tensor in result.tensors
            if tensor.is_output and tensor.error is not None
        ),
        default=None,
    )
