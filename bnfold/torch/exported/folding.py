"""Fold an exported program: trace, lift, plan, and apply to a draft."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from bnfold.core.graph import Value
from bnfold.core.planner import plan_folds
from bnfold.errors import InputError
from bnfold.options import FoldOptions, RunOptions
from bnfold.report.summary import mode_and_norm_notes, summarise
from bnfold.report.types import Count, Report, Timing, Verification
from bnfold.torch.exported import modes
from bnfold.torch.exported.draft import Draft
from bnfold.torch.exported.limits import ExportedLimits
from bnfold.torch.exported.nodes import operators
from bnfold.torch.exported.rewrite import DraftRewrite
from bnfold.torch.exported.running import PROBES, as_module
from bnfold.torch.exported.tracing import trace_exported
from bnfold.torch.files import exporting
from bnfold.torch.lift import weighted
from bnfold.torch.lift.graph import lift
from bnfold.torch.lift.norm_affine import count_norms
from bnfold.torch.model.examples import Example
from bnfold.torch.verify.folds import Region, verify_fold, with_forced_eval_note
from bnfold.torch.verify.latency import time_models
from bnfold.torch.verify.outputs import check_export


class FoldedExported:
    def __init__(
        self, exported: ExportedProgram, examples: Sequence[Example], options: FoldOptions
    ) -> None:
        self._given = exported
        self._forced = 0
        if options.force_eval:
            exported, self._forced = modes.force_eval(exported, options)
        modes.refuse_training(exported, options)
        self._source = exported
        self._examples = [example.fresh() for example in examples]
        self._trace = trace = trace_exported(exported, self._examples[0])

        limits = ExportedLimits(exported, trace, options)
        graph = lift(limits)
        notes = mode_and_norm_notes(self._forced, count_norms(limits), options.norm_affine)
        neutral = limits.split_norms(graph) if options.norm_affine else {}
        if limits.add_unseen_norms(graph):
            notes += (
                "Subgraphs are not folded. "
                "To be rid of those for no_grad, export inside torch.no_grad().",
            )
        layers = sum(weighted.layer_operands(call) is not None for call in trace.calls)
        self.plan = plan = plan_folds(graph, options.for_planner(limits.can_merge))
        self._draft = Draft(exported)
        rewrite = DraftRewrite(self._draft, trace, plan, options.leftover, neutral)
        self._rewritten = rewrite.rewritten
        self.program = self._draft.finish()
        self.model: ExportedProgram | nn.Module = self.program

        self.differs = not plan.is_empty or bool(self._rewritten) or bool(self._forced)
        before = len(list(operators(self._given.graph_module)))
        after = len(list(operators(self.program.graph_module)))
        report = summarise(
            "torch", plan, layers, Count(before=before, after=after), self._rewritten
        )
        self.report: Report = replace(report, notes=(*notes, *report.notes))

    def verify(self, options: RunOptions) -> Verification:
        """Compare the programs at the first unchanged tensor after each fold."""
        respelled = {kept.calls[0].outputs[0]: kept.calls[0].name for kept in self._rewritten}
        present = set(self.program.graph.nodes)
        old_nodes = {}
        new_nodes = {}
        regions = {}
        for value, fold in (self.plan.edges | respelled).items():
            name = self._node_name(value)
            if name and value not in self.plan.changed and self._draft.current(name) in present:
                old_nodes[name] = name
                new_nodes[name] = self._draft.current(name).name
                regions[f"{PROBES}.{name}"] = Region(fold, value.precision, ends_fold=True)

        source = partial(as_module, self._source, old_nodes)
        folded = partial(as_module, self.program, new_nodes)
        result = verify_fold(source, folded, regions, self._examples, options)
        if self._forced:
            models = as_module(self._given), as_module(self.program)
            return with_forced_eval_note(result, *models, self._examples[0])
        return result

    def _node_name(self, value: Value) -> str | None:
        maker = self._trace.facts[value].maker if value in self._trace.facts else None
        if maker is None or maker.source is None:
            return None
        if not isinstance(maker.source.meta["val"], tuple | list):
            return str(maker.source.name)
        return next(
            (
                user.name
                for user in maker.source.users
                if user.args[1] == maker.outputs.index(value)
            ),
            None,
        )

    def bench(self, options: RunOptions) -> list[Timing]:
        return time_models(
            as_module(self._source), as_module(self.program), self._examples[0], options
        )

    def save(self, path: Path) -> None:
        if path.suffix.lower() not in exporting.WRITERS:
            problem = "an exported program is saved as .pt2 or .onnx"
            raise InputError(f"cannot write {path}: {problem}. Choose one")
        original = partial(as_module, self._source, None)
        check = partial(check_export, original, self._examples[0], path)
        exporting.write(self.program, path, check)
