"""Fold a `torch.nn.Module`: record, lift, plan, and apply to a copy."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bnfold.core.graph import Graph, Value
from bnfold.core.planner import plan_folds
from bnfold.errors import InputError
from bnfold.options import FoldOptions, RunOptions
from bnfold.report.summary import mode_and_norm_notes, summarise
from bnfold.report.types import Count, Report, Timing, Verification
from bnfold.torch.apply.merging import MergeFilter
from bnfold.torch.eager import caveats, modes
from bnfold.torch.eager.limits import ModuleLimits, kept_modules
from bnfold.torch.eager.recipe import follow
from bnfold.torch.eager.rewrite import ModuleRewrite
from bnfold.torch.eager.saving import save_module
from bnfold.torch.lift import table, weighted
from bnfold.torch.lift.graph import lift
from bnfold.torch.lift.norm_affine import count_norms, split_norms
from bnfold.torch.model.copies import check_stored, copy_model, rewrap, unwrap
from bnfold.torch.model.examples import Example
from bnfold.torch.trace.calls import Trace
from bnfold.torch.trace.record import Recorder
from bnfold.torch.trace.scratch import baked_copy
from bnfold.torch.verify import checks


class FoldedModule:
    def __init__(self, model: nn.Module, examples: Sequence[Example], options: FoldOptions) -> None:
        self._given, self._examples = unwrap(model), [example.fresh() for example in examples]
        check_stored(self._given)
        kept = kept_modules(self._given, options)
        self._was_forced = options.force_eval and any(getattr(m, "training", False) for m in self._given.modules())
        self._source, forced = modes.in_eval_form(self._given, kept) if options.force_eval else (self._given, 0)
        modes.refuse_training_flags(self._source, kept)
        self._recorder, self._variants = _record(self._source, self._given, self._examples)
        warnings = modes.refuse_training_calls(self._recorder, kept)

        limits = ModuleLimits(self._recorder, options, kept)
        graph = lift(limits)
        layers = len({node.owner for node in graph.nodes if weighted.layer_operands(node.source[0])})
        other_norms = count_norms(limits)
        neutral = split_norms(graph, limits) if options.norm_affine else {}
        limits.open_added_biases(graph)
        limits.add_unseen_norms(graph)
        self.plan = plan_folds(graph, options.for_planner(MergeFilter(self._recorder)))
        self._rewrite = ModuleRewrite(self._recorder, self.plan, options.leftover, neutral)
        self._inner = self._inner_modules(graph)

        self._folded = copy_model(self._source)
        follow(self._folded, self._rewrite.recipe, self._rewrite.tensors())
        self.model = rewrap(model, self._folded, in_eval_mode=options.force_eval)
        is_edited = not self.plan.is_empty or bool(self._rewrite.rewritten)
        self.differs = is_edited or self._was_forced
        notes = [*mode_and_norm_notes(forced, other_norms, options.norm_affine)]
        if is_edited:
            notes += caveats.notes(self._recorder, self.plan, self._rewrite, self._examples)
            warnings += caveats.warnings(self._recorder, kept)
        report = summarise("torch", self.plan, layers, self._operators(), self._rewrite.rewritten)
        self.report: Report = replace(report, notes=(*notes, *report.notes), warnings=tuple(warnings))

    def verify(self, options: RunOptions) -> Verification:
        variants = _variants(self._examples[0], options.seed) if self._variants is None else self._variants
        result = checks.compare(self._pair, self._examples, variants, options, self._exact_pair)
        if self._was_forced:
            pair = checks.Pair(copy_model(self._given), copy_model(self._folded))
            return checks.with_forced_eval_note(result, pair, self._examples[0], options.seed)
        return result

    def _pair(self) -> checks.Pair:
        return checks.Pair(copy_model(self._source), copy_model(self._folded), self._inner)

    def _exact_pair(self) -> checks.Pair:
        """Both models in float64, where rounding is too small to hide a wrong fold."""
        with torch.inference_mode(False):
            before = baked_copy(self._source).double()
            slots = self._recorder.trace.slots
            constant = (p for name, p in before.named_parameters() if name in slots and not slots[name].is_volatile)
            after = copy_model(before, {id(parameter): parameter for parameter in constant})  # shared, to save memory
            follow(after, self._rewrite.recipe, self._rewrite.tensors(exact=True))
        return checks.Pair(before, after, self._inner)

    def bench(self, options: RunOptions) -> list[Timing]:
        return checks.time_models(copy_model(self._source), copy_model(self._folded), self._examples[0], options)

    def save(self, path: Path) -> None:
        save_module(self._source, self._folded, self._rewrite.recipe, self._examples[0], path)

    def _inner_modules(self, graph: Graph) -> dict[str, str]:
        """Where verification looks: the first modules after each fold whose output is unchanged, with that fold."""
        plan, rewrite = self.plan, self._rewrite
        ends: dict[Value, str] = {}
        for path, frames in self._recorder.trace.frames.items():
            if not path or rewrite.opened.get(path, path) != path or rewrite.is_replaced_by_operator(path):
                continue
            if all(frame.output and frame.output not in plan.changed and any(frame.calls()) for frame in frames):
                ends.update({f.output: path for f in frames if f.output and f.output not in ends})
        pending = plan.edges | {kept.calls[0].outputs[0]: kept.calls[0].name for kept in rewrite.rewritten}
        inner: dict[str, str] = {}
        for node in graph.nodes:
            inherited = next((pending[v] for v in node.inputs if v in pending and v not in ends), None)
            for value in node.outputs:
                if fold := pending.get(value, inherited):
                    pending[value] = fold
                    if value in ends:
                        inner.setdefault(ends[value], fold)
        return inner

    def _operators(self) -> Count:
        """How many operators the first example call runs, before and after the fold."""
        calls = set(self._recorder.trace.runs[0].calls())
        saved = sum(number for call, number in self._rewrite.saved.items() if call in calls)
        return Count(before=len(calls), after=len(calls) - saved)


def _variants(example: Example, seed: int) -> list[list[Example]]:
    return [example.variants(seed), example.larger_images(seed)]


def _record(
    model: nn.Module, original: nn.Module, examples: Sequence[Example]
) -> tuple[Recorder, list[list[Example]] | None]:
    """Records the examples. If sizes or values may steer the code, variants are recorded too, and returned."""
    accepted: list[Example] = []

    def recorded() -> tuple[Recorder, list[Any]]:
        recorder = Recorder(model, original)
        batches, *_ = [recorder.record(example) for example in (*examples, *accepted)]
        return recorder, batches

    recorder, batches = recorded()
    if not _depends_on_input(recorder.trace):
        return recorder, None
    other_values, larger = _variants(examples[0], seed=0)
    for choices in other_values, larger:
        for variant in choices:
            with suppress(InputError):
                # Skip a larger image that changes the batch size: `view(-1, 256)` accepts one, by accident.
                if recorder.record(variant) == batches or choices is other_values:
                    accepted.append(variant)
                    break
            recorder, _ = recorded()  # start again, since the rejected call is now in the trace
    return recorder, [[variant] for variant in accepted]


def _depends_on_input(trace: Trace) -> bool:
    frames = (frame for frames in (trace.runs, *trace.frames.values()) for frame in frames)
    has_guesses = any(call.name in table.GUESSED_RESHAPES or call.name == "squeeze" for call in trace.calls)
    return has_guesses or any(frame.reads_sizes or frame.reads_values for frame in frames)
