"""Compare and time two PyTorch models. Both are copies that nobody else holds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from bnfold.core.arrays import Array
from bnfold.errors import InputError
from bnfold.options import RunOptions
from bnfold.report.summary import forced_eval_note
from bnfold.report.types import Timing, Verification
from bnfold.torch.model.copies import copy_model, isolated
from bnfold.torch.model.examples import Example
from bnfold.torch.model.failures import failing_as, told
from bnfold.torch.model.tensors import stored_tensors
from bnfold.torch.verify.capture import Capture, capture
from bnfold.torch.verify.tails import outputs_with_same_tails
from bnfold.verification.compare import MAX_DRIFT, Comparison, Probe
from bnfold.verification.timing import time_pair

_EXACT = " in float64"
_OWN_ERRORS_ALLOWED = 3  # one for the original, and two for a fold that rounds about as well
_ROUNDING = (
    "The models agree in float64, so rounding is the likely cause. "
    "Fold in a wider type and convert afterwards, or set rtol"
)


@dataclass
class Pair:
    before: nn.Module
    after: nn.Module
    inner: Mapping[str, str] = field(default_factory=dict)


@dataclass
class _Sample:
    example: Example
    expected: Capture
    actual: Capture
    exact: dict[str, Array] = field(default_factory=dict)
    """The original's tensors in float64, once they are needed."""


class _Crash(Exception):
    """The second model fails where the first does not."""


def compare(
    make_pair: Callable[[], Pair],
    examples: Sequence[Example],
    variants: Sequence[Sequence[Example]],
    running: RunOptions,
    exact_pair: Callable[[], Pair] | None = None,
    unasked: Sequence[Example] = (),
) -> Verification:
    """Compares two models on the examples, and on the first of each list of `variants` that the original runs.

    `unasked` calls run in float64 alone, if the model can: they return inner tensors, where rounding adds up.
    The pairs are made here, so that only one is in memory at a time.
    """
    check_options(running)
    notes: list[str] = []
    try:
        samples = (
            _exact_samples(exact_pair, [*examples, *unasked], running, notes) if exact_pair else []
        )
        examples = examples if samples else [*examples, *unasked]
        exact, pair = len(samples), make_pair()
        for example in examples:
            with failing_as(example.failure):
                expected = capture(pair.before, example, pair.inner, "", running.seed)
            samples.append(_Sample(example, expected, _capture_after(pair, example, "", running)))
        for choices in variants:
            samples += _first_that_runs(pair, choices, "", running)
    except _Crash as crash:
        advice = (
            ". If the model's code reads a layer that is gone, name that layer in keep"
            if exact_pair
            else ""
        )
        return Verification(
            verdict="failed",
            message=f"the second model fails where the first runs: {crash}{advice}",
        )
    own_type = samples[exact:]
    for sample in own_type:
        before, after = sample.expected.types, sample.actual.types
        for name in (name for name in before if after.get(name, before[name]) != before[name]):
            return Verification(
                verdict="failed", message=f"output '{name}' is {after[name]}, not {before[name]}"
            )
    if any(
        s.expected.types == s.actual.types and [*s.expected.types] != [*s.actual.types]
        for s in own_type
    ):
        notes.append("The models give their outputs under the same names, but in another order.")
    probes, judge = (
        _probes(samples, exact or len(examples)),
        _Judge(pair, samples[:exact], own_type, running),
    )
    result = judge.verdict(probes, notes)
    if result.verdict != "failed" or result.worst is None or result.worst.name.endswith(_EXACT):
        return result
    # The float64 samples come first, so a later first failure means that they passed.
    failed = replace(result, message=f"{result.message}. {_ROUNDING}") if exact else result
    if running.rtol is not None or result.worst.error is None:
        return failed
    judge.add_references(exact_pair)
    if exact:
        own = _errors(probes, ((sample.expected.arrays, sample.exact) for sample in own_type))
        allowing = [_allowing(probe, own.get(probe.name, 0)) for probe in probes]
        note = f"The models agree in float64. In their own type {result.message}, as the original's own rounding explains."
    else:
        allowing = probes
        note = f"The original's own rounding explains a miss: {result.message}. It was run in float64 to see that."
    second = judge.verdict(allowing, [*notes, note])
    if second.worst is not None and second.worst.fold and not second and judge.restart_each_fold():
        steps = (
            probes if exact else [probe.for_one_step() for probe in probes]
        )  # then nothing else checks the plan
        strict = [step if step.fold else whole for step, whole in zip(steps, allowing, strict=True)]
        note = f"Each fold was checked from the original's tensors. Run as a whole, rounding adds up: {result.message}."
        second = judge.verdict(strict, [*notes, note])
    return second or failed


@dataclass
class _Judge:
    """Gives the verdict on the samples. Its other methods prepare a second look after a miss."""

    pair: Pair
    in_float64: Sequence[_Sample]
    own_type: Sequence[_Sample]
    running: RunOptions
    wide: nn.Module | None = None
    """The original in float64."""

    def verdict(self, probes: Sequence[Probe], notes: Sequence[str]) -> Verification:
        outputs = [probe.name for probe in probes if probe.is_output]
        has_floats = any(
            x.is_floating_point() and x.numel() > 1 for x in self.own_type[0].example.tensors
        )
        inputs_vary = has_floats and len(self.own_type) > 1
        comparison = Comparison(probes, self.running.rtol, self.running.atol, outputs, inputs_vary)
        for sample in (*self.in_float64, *self.own_type):
            comparison.add(sample.expected.arrays, sample.actual.arrays, sample.exact)
        for sample in self.own_type if comparison.result().verdict != "failed" else ():
            if unproven := comparison.unproven():
                for name in self._with_same_tails(sample, comparison.needs_change).intersection(
                    unproven
                ):
                    comparison.vouch(name)
        return comparison.result(notes)

    def _with_same_tails(self, sample: _Sample, needs_change: bool) -> set[str]:
        models, is_fold = (self.pair.before, self.pair.after), bool(self.pair.inner)
        found = set(
            outputs_with_same_tails(*models, sample.example, self.running, is_fold, needs_change)
        )
        if (
            self.pair.inner
        ):  # trust plain outputs: their steps cannot be watched, and a fold leaves that code alone
            found |= sample.expected.arrays.keys() - sample.expected.types.keys()
        return found

    def add_references(self, exact_pair: Callable[[], Pair] | None) -> None:
        with suppress(Exception):  # nobody promised that the original runs in float64
            self.wide = exact_pair().before if exact_pair else copy_model(self.pair.before).double()
            for sample in self.own_type:
                found = capture(
                    self.wide, _doubled(sample.example), self.pair.inner, "", self.running.seed
                )
                inputs = {
                    f"the input of {decision.name}": decision.inputs for decision in found.decisions
                }
                names = {name: name.rpartition(" on input ")[0] for name in sample.expected.arrays}
                sample.exact = found.arrays | {
                    name: inputs[stem] for name, stem in names.items() if stem in inputs
                }

    def restart_each_fold(self) -> bool:
        """Compute the inner tensors again, each fold starting from the original's, so that no rounding adds up."""
        with suppress(RuntimeError):  # some tensors cannot be written to
            for sample in self.own_type:
                originals: dict[str, Tensor] = {}
                self._restarted(self.pair.before, sample.example, originals)
                sample.actual.arrays |= self._restarted(self.pair.after, sample.example, originals)
                if self.wide is not None and sample.exact:
                    sample.exact |= self._restarted(self.wide, _doubled(sample.example), originals)
            return True
        return False

    def _restarted(
        self, model: nn.Module, example: Example, originals: dict[str, Tensor]
    ) -> dict[str, Array]:
        """Keep each inner tensor, then overwrite it with the original's. The original's run fills `originals`."""

        def visit(name: str, tensor: Tensor) -> None:
            if model is self.pair.before:
                originals.setdefault(name, tensor.clone())
            elif name in originals and originals[name].shape == tensor.shape:
                tensor.copy_(originals[name])

        found = capture(model, example, self.pair.inner, "", self.running.seed, visit)
        return {probe.name: found.arrays[probe.name] for probe in found.probes if probe.fold}


def _errors(
    probes: Sequence[Probe], runs: Iterable[tuple[dict[str, Array], dict[str, Array]]]
) -> dict[str, float]:
    """Each tensor's largest difference between the two runs, as a share of its largest value in the first."""
    comparison = Comparison(probes, rtol=1, atol=0)
    for expected, actual in runs:
        comparison.add({name: array for name, array in expected.items() if name in actual}, actual)
    return {
        tensor.name: tensor.error
        for tensor in comparison.result().tensors
        if tensor.error is not None
    }


def _allowing(probe: Probe, own_error: float) -> Probe:
    rtol = probe.precision.rtol
    allowed = min(max(rtol, _OWN_ERRORS_ALLOWED * own_error), MAX_DRIFT * rtol)
    return replace(probe, precision=replace(probe.precision, rtol=allowed))


def _doubled(example: Example) -> Example:
    return example.mapped(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)


def with_forced_eval_note(
    result: Verification, pair: Pair, example: Example, seed: int
) -> Verification:
    """Add a note on how far the outputs moved when the model was put in eval mode."""
    errors = []
    with suppress(
        Exception
    ):  # in training mode a batch of one can fail, and a detector asks for targets
        expected, actual = (
            capture(model, example, {}, "", seed) for model in (pair.before, pair.after)
        )
        errors = list(_errors(expected.probes, [(expected.arrays, actual.arrays)]).values())
    return replace(result, notes=(*result.notes, forced_eval_note(max(errors, default=None))))


def check_options(running: RunOptions) -> None:
    if running.inputs is not None or running.input_shapes or running.provider:
        raise InputError(
            "inputs, input_shapes and provider are for ONNX models. "
            "A PyTorch model runs on its example arguments, on the device where it is"
        )


def _exact_samples(
    make: Callable[[], Pair], examples: Sequence[Example], running: RunOptions, notes: list[str]
) -> list[_Sample]:
    samples: list[_Sample] = []
    try:
        pair = make()
    except TypeError:  # the device has no float64
        examples = []
    for example in examples:
        samples += _first_that_runs(pair, [_doubled(example)], _EXACT, running)
    if not samples or len(samples) < len(examples):
        notes.append("The model does not run in float64, so it was compared in its own types only.")
        return []
    return samples


def _first_that_runs(
    pair: Pair, choices: Sequence[Example], suffix: str, running: RunOptions
) -> list[_Sample]:
    for example in choices:
        try:
            expected = capture(pair.before, example, pair.inner, suffix, running.seed)
        except Exception:  # nobody promised that the model takes this input
            continue
        if not any(
            array.dtype.kind == "f" and np.isnan(array).any() for array in expected.arrays.values()
        ):
            return [_Sample(example, expected, _capture_after(pair, example, suffix, running))]
    return []


def _capture_after(pair: Pair, example: Example, suffix: str, running: RunOptions) -> Capture:
    try:
        return capture(pair.after, example, pair.inner, suffix, running.seed)
    except Exception as error:
        raise _Crash(told(error)) from error


def _probes(samples: Sequence[_Sample], strict: int) -> list[Probe]:
    """Merges the samples' probes. Those of the first `strict` samples must each agree at least once."""
    probes: dict[str, Probe] = {}
    for number, sample in enumerate(samples, 1):
        for probe in _with_tipped_decision(sample, number):
            if (known := probes.get(probe.name)) is not None:
                del probes[
                    probe.name
                ]  # it must come after the decision that it follows in this sample
                probe = replace(probe, after=probe.after | known.after, required=known.required)
            elif number > strict:
                probe = replace(probe, required=False)
            probes[probe.name] = probe
    return list(probes.values())


def _with_tipped_decision(sample: _Sample, number: int) -> list[Probe]:
    """The sample's probes, plus the first decision on which the runs differ, whose input must still agree."""
    expected, actual = sample.expected, sample.actual
    extra = [
        replace(probe, required=False)
        for probe in actual.probes
        if probe.name not in expected.arrays
    ]
    for probe in extra:  # an output that only the second model has is a difference too
        expected.arrays[probe.name] = np.zeros((0, 0, 0))
    probes = expected.probes + extra
    for first, second in zip(expected.decisions, actual.decisions, strict=False):
        if first.name != second.name or first.inputs.shape != second.inputs.shape:
            break
        if not all(map(np.array_equal, first.outputs, second.outputs)):
            name = f"{first.name} on input {number}"
            for run, decision, mark in (expected, first, 0), (actual, second, 1):
                run.arrays |= {f"the input of {name}": decision.inputs, name: np.array(mark)}
            tipped = [
                replace(first.probe, name=f"the input of {name}"),
                Probe(name, is_decision=True, reads=(f"the input of {name}",)),
            ]
            after = [
                replace(p, after=frozenset([name]), required=not p.is_output)
                for p in probes[first.position :]
            ]
            return probes[: first.position] + tipped + after
    return probes


def time_models(
    before: nn.Module, after: nn.Module, example: Example, running: RunOptions
) -> list[Timing]:
    check_options(running)
    tensors = [*example.tensors, *stored_tensors(before).values()]
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}

    def runner(model: nn.Module) -> Callable[[], None]:
        given = example.fresh()

        def run() -> None:
            given.run(model)
            for device in devices:
                torch.accelerator.synchronize(device)

        return run

    where = ", ".join(sorted(map(str, devices))) or f"{torch.get_num_threads()} CPU thread(s)"
    with isolated(running.seed), failing_as(example.failure):
        return [time_pair(runner(before), runner(after), f"eager PyTorch on {where}")]
