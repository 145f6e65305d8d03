"""Lint rule BNF002: a training step runs on a model that an evaluation left in eval mode.

    net.train()
    for epoch in range(10):
        loss(net(x), y).backward()   # From the second epoch on, this runs in eval mode.
        optimizer.step()
        net.eval()
        validate(net)

An `eval()` straight before training freezes BatchNorm on purpose. It is a leftover if the same step
ran in train mode on an earlier pass of the loop, or if that `eval()` first served an evaluation.

The linter follows the code without running it, and goes round loops more than once. Each time it
meets a forward call, it adds a `Forward` event to the trace. The event's `switches` are the
`train()` and `eval()` calls that may be in force, and `modes` are their modes. Its `root` is the
whole model, and its `risk` is NONE if no layer depends on the mode.
"""

from collections.abc import Iterator

from bnfold.lint.flow.modes import Mode, Switch
from bnfold.lint.flow.trace import Forward, Trace
from bnfold.lint.flow.values import Risk
from bnfold.lint.naming import DELIBERATE, words
from bnfold.lint.rules.mistake import Mistake, model_name, with_evidence


def check(trace: Trace) -> Iterator[Mistake]:
    steps_in_train_mode = set()
    reported_models = set()
    first_served_evaluation: dict[Switch, bool] = {}  # Settled by the first call under each.
    for event in trace.of(Forward):
        if not event.backpropagated:
            # A call that only gives a loss its target, as in Q-learning, is no evaluation.
            if event.modes == {Mode.EVAL} and not event.feeds_loss:
                for switch in event.switches:
                    first_served_evaluation.setdefault(switch, True)
            continue
        # The same call, reached through the same callers, is the same step.
        step = (event.model, event.site.node, *(caller.node for caller in event.callers))
        if Mode.EVAL not in event.modes:
            steps_in_train_mode.add(step)
            continue

        is_later_pass = step in steps_in_train_mode and bool(event.loops)
        # `backbone.eval()` with `SGD(head.parameters())` is a frozen part: it is in eval mode on
        # every path, and the optimizer is not for it.
        is_meant_to_learn = event.optimizer_has_its_parameters or event.modes != {Mode.EVAL}
        for switch in event.switches:
            served_evaluation = first_served_evaluation.setdefault(switch, False)
            is_leftover = is_later_pass or (served_evaluation and is_meant_to_learn)
            if is_leftover and event.root not in reported_models and _does_harm(event, switch):
                reported_models.add(event.root)
                yield _mistake(event, switch, is_later_pass)


def _does_harm(event: Forward, switch: Switch) -> bool:
    """Whether this is the user's `eval()`, and it still held when the optimizer took its step."""
    # `by_library` marks the eval mode that `from_pretrained` sets.
    if switch.mode is not Mode.EVAL or switch.by_library or switch not in event.switches_at_step:
        return False
    # A function named like `adapt` may train in eval mode on purpose. The names of classes do not
    # count, since a `BayesNet` still trains as usual.
    is_deliberate = any(words(function.name) & DELIBERATE for function in event.functions)
    return event.risk is not Risk.NONE and not is_deliberate


def _mistake(event: Forward, switch: Switch, is_later_pass: bool) -> Mistake:
    name = model_name(event)
    claim = f"`{name}` is trained in eval mode"
    fix = f"call `{name}.train()` first"
    if is_later_pass:
        claim += " on later passes"
        fix = f"call `{name}.train()` inside the loop"
    assert switch.site
    return with_evidence("BNF002", event, claim, ["set at ", switch.site], fix)
