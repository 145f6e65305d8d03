"""For BNF001: tell an evaluation from the other calls to a model that is being trained.

Such a model is often called without a backward pass for good reasons: a GAN makes fakes for its
discriminator, an agent picks an action, and a loop logs a second metric of the training batch.
"""

import ast
from itertools import takewhile

from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.values import Risk
from bnfold.lint.naming import ADVERSARY, DATA, EVALUATION, HELD_OUT, SERVING, word_set, words_in
from bnfold.lint.rules.context import Context

_GENERATOR = word_set("generator gen g netg gan")
_REINFORCEMENT = word_set("actor critic policy q qf dqn qnetwork agent act action target")
_MENTIONS_ADVERSARY = r"(?i:discrim|critic|adversar|\bdisc?[_(]|(?<!or)gan\b|net_?d\b)|\bD[_(]"


def evaluates_a_trained_model(context: Context) -> bool:
    event = context.event
    if event.fed_to_adversary or context.label & ADVERSARY:
        return False
    if _is_gan_generator(context):
        return _evaluates_a_generator(context)
    trains_on_noise = any(step.synthetic_input for step in context.training_steps)
    if event.synthetic_input and (event.drawn or not trains_on_noise):
        return False  # A shape probe, or a sample from a decoder.
    if context.is_evaluation or context.purpose & (SERVING - EVALUATION):
        return True
    if (context.label | context.purpose) & _REINFORCEMENT:
        return False
    if context.in_training_loop:
        return _scores_an_epoch(context)
    if context.mode_is_unset and context.root.argument_of and not context.root.learns:
        return False  # An attack, whose gradients go to the input. Its caller chooses the mode.
    # Features that are stored before any training, as in a memory bank, may have to match its own.
    is_before_training = context.training_steps and not event.earlier_backward_passes
    return event.read_out or (event.no_grad and not is_before_training)


def _is_gan_generator(context: Context) -> bool:
    calls = context.trace.forwards_by_root[context.root]
    if any(call.fed_to_adversary and call.feeds_loss for call in calls):
        return True
    if not context.label & _GENERATOR:
        return False
    # The name is enough, unless the training is in view and has no adversary.
    sites = [site for step in context.training_steps for site in (step.site, *step.callers)]
    return not sites or any(site.source.mentions(_MENTIONS_ADVERSARY) for site in sites)


def _evaluates_a_generator(context: Context) -> bool:
    """Sampling from a GAN in train mode is customary, so this needs a clear sign."""
    event = context.event
    epochs = {loop.node for loop in event.loops if loop.trains}
    calls = context.trace.forwards_by_root[context.root]
    # Each epoch calls a `train()` that has nothing to undo, unless this call ran in eval mode.
    resets_mode = any(switch.loop in epochs for switch in context.train_calls)
    is_ever_in_eval = any(Mode.EVAL in call.modes for call in calls)
    is_between_epochs = _follows_steps_in_a_loop(context, deeper_than=len(epochs))
    if resets_mode and not is_ever_in_eval and is_between_epochs and event.read_out:
        return True
    if event.synthetic_input:
        return False
    over_test_set = bool(event.loops and words_in(event.loops[-1].over) & HELD_OUT)
    if over_test_set and not event.loops[-1].trains and event.no_grad and event.read_out:
        return True
    return bool(context.purpose & EVALUATION) and (over_test_set or not event.drawn)


def _scores_an_epoch(context: Context) -> bool:
    """Whether a call inside the training loop comes between epochs, and not within a step."""
    event = context.event
    loop = event.loops[-1]
    if not loop.trains:  # The call has a loop of its own.
        if words_in(loop.over) & DATA:
            return event.read_out or event.no_grad
        may_be_rollout = isinstance(loop.node, ast.While) or "range" in words_in(loop.over)
        return event.read_out and event.no_grad and not may_be_rollout
    if any(step.loops[-1:] == (loop,) for step in context.training_steps):
        return False  # Each pass of this loop is one step.
    if not event.read_out or event.risk < Risk.POSSIBLE:
        return False
    return _follows_steps_in_a_loop(context, deeper_than=len(event.loops))


def _follows_steps_in_a_loop(context: Context, deeper_than: int) -> bool:
    calls = context.trace.forwards_by_root[context.root]
    earlier = takewhile(lambda call: call is not context.event, calls)
    return any(call.backpropagated and len(call.loops) > deeper_than for call in earlier)
