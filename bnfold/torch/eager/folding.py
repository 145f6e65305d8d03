"""Fold a `torch.nn.Module`: record, lift, plan, and apply to a copy."""

from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from bnfold.core.graph import Graph, Value
from bnfold.options import FoldOptions, RunOptions
from bnfold.report.summary import mode_and_norm_notes, summarise
from bnfold.report.types import Count, Report, Timing, Verification
from bnfold.torch.eager import caveats, modes
from bnfold.torch.eager.limits import kept_modules
from bnfold.torch.eager.planning import plan_module
from bnfold.torch.eager.recipe import follow
from bnfold.torch.eager.recording import variants_of
from bnfold.torch.eager.rewrite import ModuleRewrite
from bnfold.torch.eager.saving import save_module
from bnfold.torch.model.copies import check_stored, copy_model, rewrap, unwrap
from bnfold.torch.model.examples import Example
from bnfold.torch.trace.scratch import baked_copy
from bnfold.torch.verify import checks


class FoldedModule:
    def __init__(self, model: nn.Module, examples: Sequence[Example], options: FoldOptions) -> None:
        self._given, self._examples = unwrap(model), [example.fresh() for example in examples]
        check_stored(self._given)
        kept = kept_modules(self._given, options)
        self._was_forced = options.force_eval and any(
            getattr(m, "training", False) for m in self._given.modules()
        )
        self._source, forced = (
            modes.in_eval_form(self._given, kept) if options.force_eval else (self._given, 0)
        )
        modes.refuse_training_flags(self._source, kept)
        planned = plan_module(self._source, self._given, self._examples, options, kept)
        self._recorder, self._variants, self.plan = planned.recorder, planned.variants, planned.plan
        self._unasked = planned.examples[len(examples) :]
        warnings = planned.warnings + caveats.wrapper_warnings(self._recorder, self.plan)
        self._rewrite = ModuleRewrite(self._recorder, self.plan, options.leftover, planned.neutral)
        self._rewrite.recipe.separated = planned.separated
        self._inner = self._inner_modules(planned.graph, [*planned.separated, *planned.copied])

        self._folded = copy_model(self._source)
        follow(self._folded, self._rewrite.recipe, self._rewrite.tensors())
        self.model = rewrap(model, self._folded, in_eval_mode=options.force_eval)
        is_edited = not self.plan.is_empty or bool(self._rewrite.rewritten)
        self.differs = is_edited or self._was_forced
        notes = [*mode_and_norm_notes(forced, planned.other_norms, options.norm_affine)]
        if is_edited:
            notes += caveats.notes(
                self._recorder, self.plan, self._rewrite, self._examples, self._unasked
            )
            warnings += caveats.warnings(self._recorder, kept)
        report = summarise(
            "torch", self.plan, planned.layers, self._operators(), self._rewrite.rewritten
        )
        self.report: Report = replace(
            report, notes=(*notes, *report.notes), warnings=tuple(warnings)
        )

    def verify(self, options: RunOptions) -> Verification:
        variants = (
            variants_of(self._examples[0], options.seed)
            if self._variants is None
            else self._variants
        )
        result = checks.compare(
            self._pair, self._examples, variants, options, self._exact_pair, self._unasked
        )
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
            constant = (
                p
                for name, p in before.named_parameters()
                if name in slots and not slots[name].is_volatile
            )
            after = copy_model(
                before, {id(parameter): parameter for parameter in constant}
            )  # shared, to save memory
            follow(after, self._rewrite.recipe, self._rewrite.tensors(exact=True))
        return checks.Pair(before, after, self._inner)

    def bench(self, options: RunOptions) -> list[Timing]:
        return checks.time_models(
            copy_model(self._source), copy_model(self._folded), self._examples[0], options
        )

    def save(self, path: Path) -> None:
        save_module(self._source, self._folded, self._rewrite.recipe, self._examples[0], path)

    def _inner_modules(self, graph: Graph, shared: Container[str]) -> dict[str, str]:
        """Where verification looks: the first modules after each fold whose output is unchanged, with that fold."""
        plan, rewrite = self.plan, self._rewrite
        ends: dict[Value, str] = {}
        for path, frames in self._recorder.trace.frames.items():
            if (
                not path
                or rewrite.opened.get(path, path) != path
                or rewrite.is_replaced_by_operator(path)
            ):
                continue
            if (
                path in shared
            ):  # the original has one module for all of these, so their calls cannot be told apart
                continue
            if all(
                frame.output and frame.output not in plan.changed and any(frame.calls())
                for frame in frames
            ):
                ends.update({f.output: path for f in frames if f.output and f.output not in ends})
        pending = plan.edges | {
            kept.calls[0].outputs[0]: kept.calls[0].name for kept in rewrite.rewritten
        }
        inner: dict[str, str] = {}
        for node in graph.nodes:
            inherited = next(
                (pending[v] for v in node.inputs if v in pending and v not in ends), None
            )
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
