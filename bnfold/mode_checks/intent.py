"""Tell from the last `train()` or `eval()` whether the program means the mode that a call has."""

from typing import Any

from torch import Tensor

from bnfold.mode_checks import private
from bnfold.mode_checks.layers import Call, Layer


def chose_train_mode(layer: Layer, call: Call) -> bool:
    """Whether `train()` was called for this use of the layer."""
    switch = layer.switch
    if switch is None or not switch.training or switch.caller is None:
        return False
    if _is_singled_out(layer, call) and (not call.training or layer is call.root):
        return True  # as for Monte Carlo dropout, or test-time adaptation
    if switch.stack.exporter:  # as for `torch.onnx.export(training=TRAINING)`
        return switch.stack.own == call.stack.own
    if switch.led_to_training:
        return False
    is_running = call.stack.is_in_function_of(switch.caller)
    first = switch.first_call
    has_returned = not is_running and first.stack.is_in_function_of(switch.caller)
    if not call.stack.was_deliberate and (has_returned or first.step < call.step):
        return False  # it was meant for an earlier use, such as a teacher's targets
    if switch.restores:  # the `train()` at the end of an evaluation is for the next epoch
        return is_running and not switch.stack.led_to_training
    return switch.is_own or (is_running and not call.stack.frames[0].is_own)


def _is_singled_out(layer: Layer, call: Call) -> bool:
    """Whether the mode was set on this layer alone, although it is part of a larger model."""
    is_part = layer is not call.root or call.stack.frames[0].in_model
    return is_part and layer.switch is not None and layer.switch.is_on_one_layer


def chose_eval_mode(layer: Layer, call: Call) -> bool:
    """Whether the program means to train in eval mode: training was the first thing done in it."""
    if layer.switch is None:  # it was copied or unpickled so, or switched before we watched
        return call.training or call.model.is_one_layer
    if _is_singled_out(layer, call):
        return True
    if not layer.switch.led_to_training:
        return False
    # A library's `eval()` in an earlier call, such as `from_pretrained`, is not the user's choice.
    own = layer.switch.stack.own
    return layer.switch.is_own or not own or own[0] in call.stack.frames


def needs_train_mode(call: Call, result: Any) -> bool:
    """Whether the call does what only train mode can, without training the model."""
    for layer in call.in_train_mode:
        norm = layer.module()
        if isinstance(norm, private.NormBase) and norm.momentum in (None, 1):
            return True  # its statistics are measured anew, as by `update_bn`
    if type(result) is not dict or not result:
        return False
    # A detector returns its losses only in train mode, so it needs that for its validation loss.
    return all(isinstance(value, Tensor) and value.dim() == 0 for value in result.values())
