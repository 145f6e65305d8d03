"""The good reasons to run a model in train mode without a backward pass. BNF001 passes over them.

An `event` is one forward call, and its `root` is the whole model. Its result is `read_out` if it
was turned into numbers. `train_calls` are the `train()` calls in force, and `training_steps` the
model's calls that reached `backward()`. `label` holds the words in the model's names, and `purpose`
those in the names of the running functions. A loop `trains` if there is a backward pass in it.
"""

import ast
from functools import lru_cache

from bnfold.lint import naming
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import Forward, ModeChange, Save, variables_assigned_in
from bnfold.lint.flow.values import Risk
from bnfold.lint.naming import DELIBERATE, last_name, word_set, words, words_in
from bnfold.lint.rules.mistake import in_unit_test
from bnfold.lint.source import Site, walk

_GENERATOR = word_set("generator gen g netg gan")
_REINFORCEMENT = word_set("actor critic policy q qf dqn qnetwork agent act action target")
_MENTIONS_ADVERSARY = r"(?i:discrim|critic|adversar|\bdisc?[_(]|(?<!or)gan\b|net_?d\b)|\bD[_(]"


def is_deliberate(event: Forward) -> bool:
    # The name of a function such as `adapt` says nothing if training goes through it too.
    is_also_a_step = any(step.site.node is event.site.node for step in event.training_steps)
    if event.purpose & DELIBERATE and not (event.is_evaluation and is_also_a_step):
        return True
    if in_unit_test(event) and (event.synthetic_input or not event.train_calls):
        return True
    if event.train_calls and repeats_one_input(event):
        return True  # Monte Carlo dropout.
    if _is_probe(event) or _refreshes_statistics(event) or _asks_a_detector_for_losses(event):
        return True
    return any(_has_explaining_comment(site) for site in _train_calls_without_training(event))


def _is_probe(event: Forward) -> bool:
    """Whether nobody needs the result: the call only checks a shape, or warms up."""
    if event.used or (event.timed and not event.train_calls):
        return False
    return event.shape_read or event.synthetic_input or (event.discarded and event.is_trained)


def _train_calls_without_training(event: Forward) -> list[Site]:
    """The `train()` calls in force that no training step uses, so they must serve this call."""
    used = {switch for step in event.training_steps for switch in step.switches}
    return [switch.site for switch in event.train_calls if switch.site and switch not in used]


def _refreshes_statistics(event: Forward) -> bool:
    """Whether the call is there only to update BatchNorm's running statistics."""
    if not event.used and not event.is_evaluation:
        keeps_them = [later for later in event.following if isinstance(later, (Save, ModeChange))]
        if event.train_calls or (keeps_them and event.loops and not event.timed):
            return True
    over_training_data = bool(event.loops) and "train" in words_in(event.loops[-1].over)
    is_silent = event.no_grad and not event.read_out
    return over_training_data and is_silent and bool(_train_calls_without_training(event))


def _has_explaining_comment(site: Site) -> bool:
    """Whether a comment such as "keep dropout on" stands on this line or the one above."""
    lines = site.source.lines[max(site.node.lineno - 2, 0) : site.node.lineno]
    return any(words(line.partition("#")[2]) & DELIBERATE for line in lines)


def _asks_a_detector_for_losses(event: Forward) -> bool:
    """`model(images, targets)`: torchvision's detectors return their losses only in train mode."""
    arguments = getattr(event.site.node, "args", [])
    return len(arguments) == 2 and "targets" in words_in(arguments[1]) and event.root.cls is None


def repeats_one_input(event: Forward) -> bool:
    """Whether the call is in a loop such as `for _ in range(n)` that never changes its input."""
    if not event.loops or event.timed:
        return False
    loop = event.loops[-1]
    if loop.trains or last_name(loop.over) not in ("range", "trange"):
        return False
    # The loop may be in a caller, and then that caller's arguments are what would change.
    calls = {event.site.node} | {site.node for site in event.callers} & _nodes_in(loop.node)
    changed = variables_assigned_in(loop.node) | {"next"}
    for node in _nodes_in(loop.node):
        match node:  # Calls that may refill a variable.
            case ast.Expr(ast.Call(func=ast.Attribute(tensor, "copy_"))):
                changed.add(last_name(tensor))
            case ast.Expr(ast.Call(args=[ast.Name(name), _, *_]) as call) if call not in calls:
                changed.add(name)
    return not any(isinstance(node, ast.Name) and node.id in changed for node in walk(*calls))


@lru_cache(maxsize=64)
def _nodes_in(loop: ast.AST) -> set[ast.AST]:
    return set(walk(loop))


def train_mode_is_an_option(event: Forward) -> bool:
    """Whether the code chose train mode where an argument could have made it choose eval mode."""
    for site in _train_calls_without_training(event):
        if any(isinstance(argument, ast.Name) for argument in getattr(site.node, "args", ())):
            return True  # `model.train(flag)`
        tested: dict[ast.AST, str] = {}  # For each call right under an `if`, the tested variable.
        for branch in walk(site.source.tree):
            if isinstance(branch, ast.If):
                test = getattr(branch.test, "operand", branch.test)
                for statement in branch.body + branch.orelse:
                    if isinstance(statement, (ast.Expr, ast.Assign)):
                        tested[statement.value] = site.source.segment(getattr(test, "left", test))
        calls_to_eval = [call for call in tested if last_name(call) == "eval"]
        if any(tested[call] == tested.get(site.node) for call in calls_to_eval):
            return True
    return False


def serves_training(event: Forward) -> bool:
    """Whether a call to a model that is being trained is something other than an evaluation.

    A GAN makes fakes for its discriminator, an agent picks an action, and a loop logs a second
    metric of the training batch.
    """
    if event.fed_to_adversary or event.label & naming.ADVERSARY:
        return True
    if _is_gan_generator(event):
        return not _evaluates_a_generator(event)
    trains_on_noise = any(step.synthetic_input for step in event.training_steps)
    if event.synthetic_input and (event.drawn or not trains_on_noise):
        return True  # A shape probe, or a sample from a decoder.
    if event.is_evaluation or event.purpose & (naming.SERVING - naming.EVALUATION):
        return False
    if (event.label | event.purpose) & _REINFORCEMENT:
        return True
    if event.in_training_loop:
        return not _scores_an_epoch(event)
    if event.mode_is_unset and event.root.argument_of and not event.root.learns:
        return True  # An attack, whose gradients go to the input. Its caller chooses the mode.
    # Features that are stored before any training, as in a memory bank, may have to match its own.
    is_before_training = bool(event.training_steps) and not event.earlier_backward_passes
    return not event.read_out and (is_before_training or not event.no_grad)


def _is_gan_generator(event: Forward) -> bool:
    if any(call.fed_to_adversary and call.feeds_loss for call in event.trace.calls[event.root]):
        return True
    # The name is enough, unless the training is in view and has no adversary.
    sites = [site for step in event.training_steps for site in (step.site, *step.callers)]
    has_adversary = not sites or any(site.source.mentions(_MENTIONS_ADVERSARY) for site in sites)
    return bool(event.label & _GENERATOR) and has_adversary


def _evaluates_a_generator(event: Forward) -> bool:
    """Sampling from a GAN in train mode is customary, so this needs a clear sign."""
    epochs = {loop.node for loop in event.loops if loop.trains}
    # Each epoch calls a `train()` that has nothing to undo, unless this call ran in eval mode.
    resets_mode = any(switch.loop in epochs for switch in event.train_calls)
    is_ever_in_eval = any(Mode.EVAL in call.modes for call in event.trace.calls[event.root])
    is_between_epochs = _follows_steps_in_a_loop(event, deeper_than=len(epochs))
    if resets_mode and not is_ever_in_eval and is_between_epochs and event.read_out:
        return True
    if event.synthetic_input:
        return False
    over_test_set = bool(event.loops and words_in(event.loops[-1].over) & naming.HELD_OUT)
    if over_test_set and not event.loops[-1].trains and event.no_grad and event.read_out:
        return True
    return bool(event.purpose & naming.EVALUATION) and (over_test_set or not event.drawn)


def _scores_an_epoch(event: Forward) -> bool:
    """Whether a call inside the training loop comes between epochs, and not within a step."""
    loop = event.loops[-1]
    if not loop.trains:  # The call has a loop of its own.
        if words_in(loop.over) & naming.DATA:
            return event.read_out or event.no_grad
        may_be_rollout = isinstance(loop.node, ast.While) or "range" in words_in(loop.over)
        return event.read_out and event.no_grad and not may_be_rollout
    if any(step.loops[-1:] == (loop,) for step in event.training_steps):
        return False  # Each pass of this loop is one step.
    has_evidence = event.read_out and event.risk >= Risk.POSSIBLE
    return has_evidence and _follows_steps_in_a_loop(event, deeper_than=len(event.loops))


def _follows_steps_in_a_loop(event: Forward, deeper_than: int) -> bool:
    steps = event.training_steps
    return any(step.index < event.index and len(step.loops) > deeper_than for step in steps)
