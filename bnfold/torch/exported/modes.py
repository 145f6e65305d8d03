"""Find what torch.export baked in from training mode, and turn it into its inference form.

An exported program has no `training` flag. The mode lives in its operators' arguments, as in
`batch_norm(..., training=True)`. A BatchNorm in that mode cannot be folded into a layer's weights,
so `bnfold fold` refuses the program. With --force-eval, it works on a copy in which those arguments
are off and the running statistics are no longer updated.
"""

import operator

import torch
from torch import fx
from torch.export import ExportedProgram

from bnfold.errors import InputError, TrainingModeError
from bnfold.options import FoldOptions
from bnfold.report.types import Finding
from bnfold.torch.exported.editor import ProgramEditor
from bnfold.torch.exported.nodes import arguments, is_kept, module_of, name_of, operators
from bnfold.torch.model.private import inference_batch_norm
from bnfold.torch.model.training import UPDATES_STATISTICS, operator_effect

_EXPORT_AGAIN = "Call model.eval() and export again"
_SWITCHES = {"training": False, "train": False, "use_input_stats": False, "dropout_p": 0.0}
"""The arguments that hold an operator's mode, each with its value for inference."""


def _training_nodes(exported: ExportedProgram, options: FoldOptions | None) -> dict[fx.Node, str]:
    """The nodes in training mode with their effects in words, except those named by --keep."""
    found = {}
    for node in operators(exported):
        effect = operator_effect(node.target, name_of(node), arguments(node))
        if effect and not (options and is_kept(node, options)):
            found[node] = effect
    return found


def training_findings(
    exported: ExportedProgram, options: FoldOptions | None = None
) -> list[Finding]:
    """One report entry for each module exported in training mode. Only `fold` passes `options`."""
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
    editor = ProgramEditor(exported)
    copies = dict(zip(exported.graph.nodes, editor.graph.nodes, strict=True))
    for original, effect in training.items():
        switch = next((name for name in _SWITCHES if name in arguments(original)), None)
        if original not in copies or switch is None:  # the editor does not copy subgraphs
            raise _cannot_convert(original, "nothing in the graph switches it off")
        node = copies[original]
        if effect == UPDATES_STATISTICS:
            _stop_updates(editor, node)
        if name_of(node).endswith("_functional"):  # such as _native_batch_norm_legit_functional
            _replace_functional_norm(editor, node)
        else:
            editor.set_argument(node, switch, _SWITCHES[switch])
    return editor.finish(), len(training)


def _cannot_convert(node: fx.Node, why: str, remedy: str = _EXPORT_AGAIN) -> InputError:
    layer = module_of(node)[0] or node.name
    return InputError(f"--force-eval cannot convert '{layer}': {why}. {remedy}")


def _stop_updates(editor: ProgramEditor, norm: fx.Node) -> None:
    """Remove the count of batches, and the outputs by which a decomposed graph writes buffers."""
    names = [editor.stored_name(arguments(norm)[part]) for part in ("running_mean", "running_var")]
    mean, variance = map((editor.original.constants | editor.original.state_dict).get, names)
    if not isinstance(mean, torch.Tensor) or not isinstance(variance, torch.Tensor):
        raise _cannot_convert(norm, "its statistics are not stored in the program")
    if not mean.any() and (variance == 1).all():  # they are as a new BatchNorm has them
        remedy = "Measure them in PyTorch with bnfold.recalibrate, and export again"
        raise _cannot_convert(norm, "the program holds no running statistics for it", remedy)

    counter = str(names[1]).replace("running_var", "num_batches_tracked")
    editor.remove_outputs({*names, counter})
    for node, spec in editor.inputs.items():
        if spec.target == counter and counter != names[1]:  # equal if it is not named running_var
            # Each call of the norm adds one to the count, so the additions form a chain.
            while [name_of(user) for user in node.users] == ["add"]:
                [node] = node.users
                editor.discard(node)


def _replace_functional_norm(editor: ProgramEditor, node: fx.Node) -> None:
    """Replace a norm that returns its new statistics. Their readers get the stored ones."""
    named = arguments(node)
    del named["training"]
    norm = editor.add(node, inference_batch_norm, *named.values())
    # The old node's users are getitems, and its results 3 and 4 are the new statistics.
    statistics: dict[object, fx.Node] = {3: named["running_mean"], 4: named["running_var"]}
    for user in list(node.users):
        if user.args[1] in statistics:
            user.replace_all_uses_with(statistics[user.args[1]])
    editor.replace(node, editor.add(node, operator.getitem, norm, 0))
