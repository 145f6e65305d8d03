"""Tell whether a module or an operator behaves as in training, and word the finding.

Modules are judged by their flags. Operators are judged by their arguments, which also catches
`F.dropout(x)` in a module that is in eval mode. Each case becomes a `Finding`, an entry of a
report. The mode checks report it, and `bnfold.fold`, which needs inference behaviour, refuses the
model. An *effect* ends the finding's sentence: "Dropout is in training mode, so it <effect>".
"""

from typing import Any

import torch
from torch import nn

from bnfold.report.types import Finding
from bnfold.torch.model.operators import is_random, uses_batch_statistics
from bnfold.torch.model.private import Dropout, NormBase

CALL_EVAL = "Call model.eval() first"
UPDATES_STATISTICS = "normalises with the statistics of each input and overwrites its stored ones"
DROPS = "drops random values"
# Parts of the names of the operators that may be random in training mode only.
RANDOM_LAYERS = ("dropout", "bernoulli", "attention", "rrelu", "lstm", "gru", "rnn_")


def training_effect(module: nn.Module) -> str | None:
    """What the module does, in its present mode, that it would not do in eval mode."""
    return effect_in_training(module) if getattr(module, "training", False) else None


def effect_in_training(module: nn.Module) -> str | None:
    """What one of PyTorch's own layers does in training mode only, whichever mode it is in now."""
    if isinstance(module, NormBase) and module.running_var is not None:
        return UPDATES_STATISTICS
    if isinstance(module, Dropout) and module.p > 0:
        return f"zeroes a random {module.p:.0%} of its input"
    if isinstance(module, nn.RNNBase) and module.num_layers == 1:
        return None  # an RNN has dropout only between its layers
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase) and module.dropout:
        return "applies dropout"
    return None


def operator_effect(func: Any, name: str, named: dict[str, Any]) -> str | None:
    """What an aten operator does that inference should not. `named` has its arguments by name."""
    if uses_batch_statistics(name, named) and named.get("running_var") is not None:
        return UPDATES_STATISTICS
    # An RNN has dropout only between its layers.
    can_drop = any(word in name for word in RANDOM_LAYERS) and named.get("num_layers") != 1
    return DROPS if can_drop and is_random(func, named) else None


def in_training(path: str, module: nn.Module, effect: str, remedy: str = CALL_EVAL) -> Finding:
    """The finding for a module whose `training` flag is set."""
    kind = type(module).__name__
    message = f"{kind} is in training mode, so it {effect}"
    return Finding(code="training-mode", layer=path or kind, message=message, remedy=remedy)


def flag_findings(model: nn.Module, remedy: str = CALL_EVAL) -> list[Finding]:
    """A finding for each module whose `training` flag is set and has an effect."""
    effects = ((path, module, training_effect(module)) for path, module in model.named_modules())
    return [in_training(path, module, effect, remedy) for path, module, effect in effects if effect]


def operator_finding(
    path: str, module: nn.Module, name: str, effect: str, remedy: str = CALL_EVAL
) -> Finding:
    """The finding for a module that ran the operator `name` as in training."""
    kind = type(module).__name__
    code = "training-mode"
    message = f"{name} in {kind} {effect}"
    if isinstance(module, torch.fx.GraphModule | torch.jit.ScriptModule):
        # The mode may be fixed in such a graph, so that a later eval() would not help.
        remedy = "Call model.eval() before tracing, scripting or exporting it"
    elif module.training:
        return in_training(path, module, effect, remedy)
    else:
        code = "ignores-mode"
        message += ", although the module is in eval mode"
        remedy = "Pass training=self.training to the functional call"
    return Finding(code=code, layer=path or kind, message=message, remedy=remedy)
