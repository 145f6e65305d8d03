"""Fold a `torch.nn.Module`, then verify, time or save the result.

1. Refuse a model in training mode, or put a copy of it in eval mode (`modes.py`).
2. Record the operators that it runs on each `Example` call, and plan the folds (`planning.py`).
3. Turn the plan into a *recipe*, which lists the changes to its modules (`rewrite.py`).
4. Apply the recipe to a copy (`recipe.py`). A checkpoint holds it too, for `bnfold.load`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from bnfold.core.reasons import Reason
from bnfold.errors import InputError, TrainingModeError
from bnfold.options import FoldOptions, RunOptions
from bnfold.report.summary import mode_and_norm_notes, summarise
from bnfold.report.types import Count, Report, Timing, Verification, some
from bnfold.torch.eager import modes
from bnfold.torch.eager.limits import kept_modules
from bnfold.torch.eager.planning import PlannedModule, plan_module
from bnfold.torch.eager.recipe import apply_recipe
from bnfold.torch.eager.rewrite import ModuleRewrite
from bnfold.torch.eager.saving import save_checkpoint
from bnfold.torch.exported.folding import FoldedExported
from bnfold.torch.files import exporting
from bnfold.torch.model.copies import check_materialized, copy_model, rewrap, unwrap
from bnfold.torch.model.examples import Example
from bnfold.torch.model.tensors import join
from bnfold.torch.verify.folds import Region, verify_fold, with_forced_eval_note
from bnfold.torch.verify.latency import time_models
from bnfold.torch.verify.outputs import check_export, copies_of


class FoldedModule:
    """A folded copy of a module, beside the unfolded one.

    Attributes:
        plan: What was folded and merged, and why each other norm stays.
        model: The folded copy, in the wrappers that the user's model has, such as DataParallel.
        differs: False if the model was left as it was.
    """

    def __init__(self, model: nn.Module, examples: Sequence[Example], options: FoldOptions) -> None:
        self._examples = [example.cloned() for example in examples]
        self._options = options
        self._given = unwrap(model)  # the user's own, outside DataParallel or torch.compile
        self._unfolded = self._given  # or else, with force_eval, a copy in eval mode
        check_materialized(self._given)
        kept = kept_modules(dict(self._given.named_modules()), options)  # by the `keep` option
        is_training = any(getattr(part, "training", False) for part in self._given.modules())
        self._was_forced = options.force_eval and is_training
        forced_layers = 0
        if options.force_eval:
            self._unfolded, forced_layers = modes.in_eval_form(self._given, kept)
        modes.refuse_training_flags(self._unfolded, kept)

        planned = plan_module(self._unfolded, self._given, self._examples, options)
        self.plan = planned.plan
        rewrite = ModuleRewrite(planned.limits.writer, self.plan, options.leftover, planned.fills)
        self._recipe = replace(rewrite.recipe, separated=planned.separated)
        self._folded = copy_model(self._unfolded)
        apply_recipe(self._folded, self._recipe, rewrite.tensors)
        self.model = rewrap(model, self._folded, in_eval_mode=options.force_eval)
        # `respelled` are the norms that stay, and that `leftover` wrote with other operators.
        self.differs = not self.plan.is_empty or bool(rewrite.respelled) or self._was_forced
        self._recorded = planned.model  # unfolded, with any shared layer copied as in the fold
        self._regions = _regions(planned, rewrite)

        planned.settle_reasons()
        calls = list(planned.recording.trace.runs[0].calls())  # those of the first example
        operators = Count(before=len(calls), after=sum(map(rewrite.count_operators, calls)))
        report = summarise("torch", self.plan, planned.layer_count, operators, rewrite.respelled)
        notes = mode_and_norm_notes(forced_layers, planned.other_norm_count, options.norm_affine)
        warnings = (*planned.warnings, *_wrapper_warnings(planned))
        self.report: Report = replace(report, notes=(*notes, *report.notes), warnings=warnings)

    def verify(self, options: RunOptions) -> Verification:
        models = copies_of(self._recorded), copies_of(self._folded)
        result = verify_fold(*models, self._regions, self._examples, options)
        if self._was_forced:  # tell how far eval mode has moved the outputs
            copies = copy_model(self._given), copy_model(self._folded)
            return with_forced_eval_note(result, *copies, self._examples[0])
        return result

    def bench(self, options: RunOptions) -> list[Timing]:
        models = copy_model(self._unfolded), copy_model(self._folded)
        return time_models(*models, self._examples[0], options)

    def save(self, path: Path) -> None:
        suffix = path.suffix.lower()
        if suffix == ".safetensors":
            save_checkpoint(self._unfolded, self._folded, self._recipe, path)
        elif suffix in exporting.WRITERS:
            check = partial(check_export, copies_of(self._unfolded), self._examples[0], path)
            exporting.write(self._exported(path), path, check)
        else:
            problem = "a PyTorch model is saved as .safetensors, .pt2 or .onnx"
            raise InputError(f"cannot write {path}: {problem}. Choose one")

    def _exported(self, path: Path) -> ExportedProgram:
        """The folded model as one graph, folded again.

        A module keeps some norms so that its parts can still be called alone. A graph need not.
        """
        program = exporting.export(self._folded, self._examples[0], path)
        options = replace(self._options, force_eval=False)
        with suppress(TrainingModeError), torch.inference_mode(False), torch.no_grad():
            return FoldedExported(program, [Example(*program.example_inputs)], options).program
        # The second fold has refused a model that runs, say, a dropout even in eval mode. The
        # report has warned of that, so it is saved as it is.
        return program


def _regions(planned: PlannedModule, rewrite: ModuleRewrite) -> dict[str, Region]:
    """The modules whose outputs verification compares, by path, each with the fold to blame.

    They are each changed module whose output keeps its value, and the *block* around each changed
    module: the smallest one with two or more layers or norms. A node of the plan has its recorded
    operators as `source`, and each of those ran in one call of a module, its `frame`.
    """
    plan = planned.plan
    trace = planned.recording.trace
    names = {}
    for fold in plan.folds:
        for node in (*fold.calls, *fold.into):  # the norm, and the layers that absorbed it
            names[node.source[0].frame.path] = fold.calls[0].name
    edited = (node.source[0].frame.path for node in plan.edited)
    regions = {}
    for path in (*rewrite.recipe.forwards, *edited):
        if path is None or not rewrite.is_still_called(path):
            continue
        outputs = [value for frame in trace.frames[path] for value in frame.outputs]
        name = names.get(path, path) or type(planned.model).__name__
        if outputs and plan.changed.isdisjoint(outputs):  # `changed` holds tensors with new values
            regions[path] = Region(name, outputs[0].precision, ends_fold=True)
        block = planned.rule.block_around(path)
        if outputs and rewrite.is_still_called(block):
            regions.setdefault(block, Region(name, outputs[0].precision, ends_fold=False))
    return regions


def _wrapper_warnings(planned: PlannedModule) -> list[str]:
    """Warn of a model that does not run the network that it holds."""
    advice = "If it wraps a network, as a YOLO holds its .model, fold that."
    slots = planned.recording.trace.slots
    removed_by_model = planned.recording.restructured
    norms = [path for path in removed_by_model if join(path, "running_var") in slots]
    if norms:
        places = some([f"'{path}'" for path in norms])
        return [
            f"When it is called, the model removes {places}, as one that fuses itself. {advice}"
        ]
    reasons = {kept.blocker.reason for kept in planned.plan.kept}
    if planned.plan.is_empty and reasons == {Reason.NOT_RUN}:
        return [f"The model ran none of its own BatchNorms. {advice}"]
    return []
