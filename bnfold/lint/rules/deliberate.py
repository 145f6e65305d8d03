"""The good reasons to run a model in train mode without a backward pass.

BNF001, the lint rule for a forgotten `eval()`, does not report a call that `is_deliberate` or
`serves_training`. The other two public functions can make it mark a report as uncertain.

An `event` is one forward call that the linter met in the source. Its `root` is the whole model,
which has a `cls` if the linted project defines its class. `train_calls` are the `train()` calls in
force, `training_steps` are the model's calls that reached `backward()`, and `loops` run from the
outermost to the innermost. A `dummy_input` comes from `torch.rand` or the like, and a result
`became_numbers` through `item()`, `argmax()` or the like. `function_words` are the words in the
running functions' names, and `name_words` those in the model's. Names in capitals are word sets.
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
    """Whether train mode has a good reason that holds for any model, trained here or not."""
    # A name such as `adapt` in `def adapt(net, x): net(x)` explains train mode. It does not if a
    # training step and a function such as `validate` both go through this same line.
    is_also_a_step = any(step.site.node is event.site.node for step in event.training_steps)
    if event.function_words & DELIBERATE and not (event.named_as_evaluation and is_also_a_step):
        return True
    if in_unit_test(event) and (event.dummy_input or not event.train_calls):
        return True  # `def test_size(): assert Net()(x).shape == (2, 10)`
    if event.train_calls and repeats_one_input(event):
        return True  # Monte Carlo dropout: `net.train()`, then `[net(x) for _ in range(50)]`.
    if _is_probe(event) or _refreshes_statistics(event) or _asks_a_detector_for_losses(event):
        return True
    return any(_has_explaining_comment(site) for site in _train_calls_without_training(event))


def _is_probe(event: Forward) -> bool:
    """Whether nobody needs the result, as in `print(net(x).shape)` or a warm-up call."""
    if event.result_used or (event.timed and not event.train_calls):
        return False  # A benchmark needs no result, but it should still time eval mode.
    return event.shape_read or event.dummy_input or (event.result_discarded and event.is_trained)


def _train_calls_without_training(event: Forward) -> list[Site]:
    """The `train()` calls in force that no training step uses, so they must serve this call."""
    used = {switch for step in event.training_steps for switch in step.switches}
    return [switch.site for switch in event.train_calls if switch.site and switch not in used]


def _refreshes_statistics(event: Forward) -> bool:
    """Whether the call is there only to update BatchNorm's running statistics."""
    if not event.result_used and not event.named_as_evaluation:
        # `for x in loader: net(x)`. The statistics matter if `torch.save` or `eval()` follows.
        keeps_them = any(
            isinstance(later, Save) or (isinstance(later, ModeChange) and not later.train_calls)
            for later in event.next_events
        )
        if event.train_calls or (keeps_them and event.loops and not event.timed):
            return True
    # `net.train()`, then `for x in train_loader: out = net(x)` under `no_grad`.
    over_training_data = bool(event.loops) and "train" in words_in(event.loops[-1].iterable)
    is_never_read = event.no_grad and not event.became_numbers
    return over_training_data and is_never_read and bool(_train_calls_without_training(event))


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
    if loop.has_backward or last_name(loop.iterable) not in ("range", "trange"):
        return False
    # The loop may be in a caller, and then that caller's arguments are what would change.
    callers_in_loop = {site.node for site in event.callers} & _nodes_in(loop.node)
    calls = {event.site.node} | callers_in_loop
    # `next` counts as a changed variable, since `next(batches)` is new each time.
    changed = variables_assigned_in(loop.node) | {"next"}
    for node in _nodes_in(loop.node):
        match node:  # `x.copy_(batch)` and `fill(x, batch)` change `x` in place.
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
        # `if args.noisy: net.train()` with `else: net.eval()`. Any `eval()` counts whose `if` tests
        # the same variable as the one above this `train()`.
        tested: dict[ast.AST, str] = {}  # For each call right under an `if`, the tested variable.
        for branch in walk(site.source.tree):
            if isinstance(branch, ast.If):
                test = getattr(branch.test, "operand", branch.test)  # The `a` of `not a`.
                variable = site.source.segment(getattr(test, "left", test))  # The `a` of `a == b`.
                for statement in branch.body + branch.orelse:
                    if isinstance(statement, (ast.Expr, ast.Assign)):
                        tested[statement.value] = variable
        calls_to_eval = [call for call in tested if last_name(call) == "eval"]
        if any(tested[call] == tested.get(site.node) for call in calls_to_eval):
            return True
    return False


def serves_training(event: Forward) -> bool:
    """Whether a call to a model that is being trained is something other than an evaluation.

    A GAN makes fakes for its discriminator, an agent picks an action, and a loop logs a second
    metric of the training batch.
    """
    if event.fed_to_adversary or event.name_words & naming.ADVERSARY:
        return True  # Either call in `discriminator(generator(z))`.
    if _is_gan_generator(event):
        return not _evaluates_a_generator(event)
    # `decoder(torch.randn(8, 20))` is a sample or a shape probe, unless all the data is random.
    trains_on_noise = any(step.dummy_input for step in event.training_steps)
    if event.dummy_input and (event.shown_as_picture or not trains_on_noise):
        return True
    is_serving = event.function_words & (naming.SERVING - naming.EVALUATION)  # Such as `detect`.
    if event.named_as_evaluation or is_serving:
        return False
    if (event.name_words | event.function_words) & _REINFORCEMENT:
        return True  # `action = policy(state)`
    if event.in_training_loop:
        return not _scores_an_epoch(event)
    # `def fgsm(model, x)`, which nothing in view calls, sends its gradients to the input. The mode
    # is for its caller to choose.
    is_a_callers_model = event.mode_not_set_here and event.root.given_to_entry_point
    if is_a_callers_model and not event.root.updated_by_optimizer:
        return True
    # `bank[i] = net(x)` before the first step may have to match the features of train mode.
    is_before_training = bool(event.training_steps) and not event.earlier_backward_passes
    is_inference = event.became_numbers or (event.no_grad and not is_before_training)
    return not is_inference


def _is_gan_generator(event: Forward) -> bool:
    calls = event.trace.calls_by_root[event.root]
    if any(call.fed_to_adversary and call.feeds_loss for call in calls):
        return True  # `criterion(netD(netG(z)), real).backward()`
    # A name such as `netG` is enough, unless the files that train it mention no discriminator.
    sites = [site for step in event.training_steps for site in (step.site, *step.callers)]
    has_adversary = not sites or any(site.source.mentions(_MENTIONS_ADVERSARY) for site in sites)
    return bool(event.name_words & _GENERATOR) and has_adversary


def _evaluates_a_generator(event: Forward) -> bool:
    """Whether a GAN's generator is being scored. Mere sampling in train mode is customary."""
    epochs = {loop.node for loop in event.loops if loop.has_backward}
    # `netG.train()` at the top of each epoch is needed only to undo an `eval()`. If there is none,
    # the author forgot it before the score at the end of the epoch.
    resets_mode = any(switch.loop in epochs for switch in event.train_calls)
    calls = event.trace.calls_by_root[event.root]
    is_ever_in_eval = any(Mode.EVAL in call.modes for call in calls)
    is_between_epochs = _follows_steps_in_a_loop(event, deeper_than=len(epochs))
    if resets_mode and not is_ever_in_eval and is_between_epochs and event.became_numbers:
        return True
    if event.dummy_input:
        return False  # `netG(fixed_noise)`
    over_test_set = bool(event.loops and words_in(event.loops[-1].iterable) & naming.HELD_OUT)
    is_scored = event.no_grad and event.became_numbers
    if over_test_set and is_scored and not event.loops[-1].has_backward:
        return True  # `for x, y in test_loader: psnr += score(netG(x), y).item()`
    # In a function such as `validate`, only a picture such as `save_image(netG(x))` passes.
    is_sample = event.shown_as_picture and not over_test_set
    return bool(event.function_words & naming.EVALUATION) and not is_sample


def _scores_an_epoch(event: Forward) -> bool:
    """Whether a call inside the training loop comes between epochs, and not within a step."""
    loop = event.loops[-1]
    if not loop.has_backward:  # The call has a loop of its own.
        if words_in(loop.iterable) & naming.DATA:  # `for x, y in loader`
            return event.became_numbers or event.no_grad
        # An agent steps through its environment in a `while` or `range` loop.
        may_be_rollout = isinstance(loop.node, ast.While) or "range" in words_in(loop.iterable)
        return event.became_numbers and event.no_grad and not may_be_rollout
    if any(step.loops[-1:] == (loop,) for step in event.training_steps):
        return False  # Each pass of this loop is one step.
    # `net(X).argmax(1)` below the batch loop. Its position is weak evidence, so also require that
    # the linter has seen a BatchNorm, dropout or the like in the model.
    has_evidence = event.became_numbers and event.risk >= Risk.POSSIBLE
    return has_evidence and _follows_steps_in_a_loop(event, deeper_than=len(event.loops))


def _follows_steps_in_a_loop(event: Forward, deeper_than: int) -> bool:
    """Whether an earlier training step was nested in more loops than this, as in a batch loop."""
    steps = event.training_steps
    return any(step.index < event.index and len(step.loops) > deeper_than for step in steps)
