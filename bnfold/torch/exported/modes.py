"""Find what torch.export baked in from training mode, and turn it into its inference form."""

import operator

import torch
from torch import fx
from torch.export import ExportedProgram

from bnfold.errors import InputError, TrainingModeError
from bnfold.options import FoldOptions
from bnfold.report.types import Finding
from bnfold.torch.exported.draft import Draft
from bnfold.torch.exported.nodes import arguments, is_kept, module_of, name_of, operators
from bnfold.torch.model.private import frozen_batch_norm
from bnfold.torch.model.training import UPDATES_STATISTICS, operator_effect

_EXPORT_AGAIN = "Call model.eval() and export again"
_SWITCHES = {"training": False, "train": False, "use_input_stats": False, "dropout_p": 0.0}


def _training_nodes(exported: ExportedProgram, options: FoldOptions | None) -> dict[fx.Node, str]:
    effects = {
        node: operator_effect(node.target, name_of(node), arguments(node))
        for node in operators(exported.graph_module)
    }
    return {
        node: effect
        for node, effect in effects.items()
        if effect and not (options and is_kept(node, options))
    }


def training_findings(
    exported: ExportedProgram, options: FoldOptions | None = None
) -> list[Finding]:
    remedy = f"{_EXPORT_AGAIN}, or fold with --force-eval" if options else _EXPORT_AGAIN
    findings = {}
    for node, effect in _training_nodes(exported, options).items():
        layer = module_of(node)[0] or node.name
        message = f"{name_of(node)} was exported in training mode, so it {effect}"
        findings[layer] = Finding(code="training-mode", layer=layer, message=message, remedy=remedy)
    return list(findings.values())


def refuse_training(exported: ExportedProgram, options: FoldOptions | None = None) -> None:
    findings = training_findings(exported, options)
    if findings:
        raise TrainingModeError(findings)


def force_eval(exported: ExportedProgram, options: FoldOptions) -> tuple[ExportedProgram, int]:
    """A copy in inference form, and how many operators were changed."""
    training = _training_nodes(exported, options)
    if not training:
        return exported, 0
    draft = Draft(exported)
    for original, effect in training.items():
        switch = next((name for name in _SWITCHES if name in arguments(original)), None)
        if original.graph is not exported.graph or switch is None:
            raise _cannot_convert(original, "nothing in the graph switches it off")
        node = draft.originals[original.name]
        if effect == UPDATES_STATISTICS:
            _stop_updates(draft, node)
        if name_of(node).endswith("_functional"):
            _replace_functional_norm(draft, node)
        else:
            draft.set_argument(node, switch, _SWITCHES[switch])
    return draft.finish(), len(training)


def _cannot_convert(node: fx.Node, why: str, remedy: str = _EXPORT_AGAIN) -> InputError:
    return InputError(
        f"--force-eval cannot convert '{module_of(node)[0] or node.name}': {why}. {remedy}"
    )


def _stop_updates(draft: Draft, node: fx.Node) -> None:
    """Remove the count of batches, and the outputs by which a functional graph writes buffers."""
    names = [
        draft.stored_name(arguments(node)[part].name) or ""
        for part in ("running_mean", "running_var")
    ]
    mean, variance = (
        draft.source.state_dict.get(name, draft.source.constants.get(name)) for name in names
    )
    if not isinstance(mean, torch.Tensor) or not isinstance(variance, torch.Tensor):
        raise _cannot_convert(node, "its statistics are not stored in the program")
    if not mean.any() and (variance == 1).all():
        remedy = "Measure them in PyTorch with bnfold.recalibrate, and export again"
        raise _cannot_convert(node, "the program holds no running statistics for it", remedy)
    counter = names[1].replace("running_var", "num_batches_tracked")
    output = draft.graph.output_node()
    pairs = list(zip(draft.outputs, output.args[0], strict=True))  # type: ignore[arg-type]
    left = [(spec, result) for spec, result in pairs if spec.target not in (*names, counter)]
    draft.outputs = [spec for spec, _ in left]
    output.args = (tuple(result for _, result in left),)
    if counter == names[1]:  # the buffers have other names, so the counter cannot be found
        return
    for reader in [each for each in draft.inputs if draft.stored_name(each.name) == counter]:
        while len(reader.users) == 1:
            [reader] = reader.users
            if name_of(reader) != "add":
                break
            draft.discard(reader)


def _replace_functional_norm(draft: Draft, node: fx.Node) -> None:
    """Replace a norm that returns its new statistics. Their readers get the stored ones."""
    named = arguments(node)
    parts = [
        named[part]
        for part in ("input", "weight", "bias", "running_mean", "running_var", "momentum", "eps")
    ]
    norm = draft.add(node, frozen_batch_norm, *parts)
    statistics: dict[object, fx.Node] = {3: named["running_mean"], 4: named["running_var"]}
    for user in list(node.users):
        if user.args[1] in statistics:
            user.replace_all_uses_with(statistics[user.args[1]])
    draft.substitute(node, draft.add(node, operator.getitem, norm, 0))
