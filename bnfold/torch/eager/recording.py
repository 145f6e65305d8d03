"""Choose the calls that a fold must hold for, and record them."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from bnfold.errors import InputError
from bnfold.torch.eager import modes
from bnfold.torch.eager.unfolded_code import FUSING
from bnfold.torch.lift import table
from bnfold.torch.model.examples import Example
from bnfold.torch.trace.calls import Trace
from bnfold.torch.trace.record import Recorder

_NOT_INFERENCE = re.compile(f"train|loss|backward|{FUSING.pattern}")


class Recording(NamedTuple):
    recorder: Recorder
    examples: list[Example]
    """The given examples, then those for the model's other forward methods."""
    variants: list[list[Example]] | None
    """The variants that were recorded too, since sizes or values may steer the code."""


def variants_of(example: Example, seed: int) -> list[list[Example]]:
    return [example.variants(seed), example.larger_images(seed)]


def record(model: nn.Module, original: nn.Module, given: Sequence[Example]) -> Recording:
    examples, accepted = list(given), list[Example]()

    def recorded() -> tuple[Recorder, list[Any]]:
        """Starts again. A rejected call cannot be taken out of a trace."""
        recorder = Recorder(model, original)
        batches, *_ = [recorder.record(example) for example in (*examples, *accepted)]
        return recorder, batches

    recorder, batches = recorded()
    for example in _other_forwards(recorder, examples[0]):
        if example.method in recorder.methods_run:
            continue
        if _records_as_inference(recorder, example):
            examples.append(example)
        else:
            recorder, _ = recorded()
    if not _depends_on_input(recorder.trace):
        return Recording(recorder, examples, None)
    other_values, larger = variants_of(examples[0], seed=0)
    for choices in other_values, larger:
        for variant in choices:
            with suppress(InputError):
                # Skip a larger image that changes the batch size: `view(-1, 256)` accepts one, by accident.
                if recorder.record(variant) == batches or choices is other_values:
                    accepted.append(variant)
                    break
            recorder, _ = recorded()
    return Recording(recorder, examples, [[variant] for variant in accepted])


def _other_forwards(recorder: Recorder, main: Example) -> list[Example]:
    """The main example, for each method that takes it and whose name promises inference. Others may save or train."""
    found = []
    for name in recorder.methods if main.method == "forward" else ():
        if name.startswith("forward") and not _NOT_INFERENCE.search(name):
            with suppress(TypeError):
                inspect.signature(getattr(recorder.model, name)).bind(*main.args, **main.kwargs)
                found.append(replace(main, method=name))
    return found


def _records_as_inference(recorder: Recorder, example: Example) -> bool:
    def state() -> tuple[object, ...]:
        is_training = [module.training for module in recorder.modules.values()]
        return is_training, len(modes.call_findings(recorder)), recorder.restructured

    before = state()
    try:
        recorder.record(example)
    except InputError:
        return False
    return state() == before


def _depends_on_input(trace: Trace) -> bool:
    frames = (frame for frames in (trace.runs, *trace.frames.values()) for frame in frames)
    has_guesses = any(
        call.name in table.GUESSED_RESHAPES or call.name == "squeeze" for call in trace.calls
    )
    return has_guesses or any(frame.reads_sizes or frame.reads_values for frame in frames)
