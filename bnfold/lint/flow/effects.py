"""What happens to models and their results, as the trace records it."""

from __future__ import annotations

import ast
from itertools import islice

from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.modes import LOST, Mode, Possible
from bnfold.lint.flow.operations import things_in
from bnfold.lint.flow.trace import Export, Forward, Graph, Save, forwards_in, graphs_in
from bnfold.lint.flow.values import (
    HELD_BACK,
    MADE_UP,
    Call,
    Constant,
    Risk,
    Tags,
    Thing,
    Usual,
    Value,
    Weights,
    tags_of,
)
from bnfold.lint.source import Site
from bnfold.lint.vocabulary import ADVERSARY, SCORING, is_model_name, last_name, words

_MAX_CALLS_BEFORE_TRAIN = 32
READ_OUTS = frozenset(
    {"item", "numpy", "tolist", "argmax", "argmin", "argsort", "topk", "eq", "detach", "data"}
)


def may_be_model(thing: Thing) -> bool:
    if thing.is_module or thing.cls or thing.tags:
        return thing.is_module
    return is_model_name(thing.name) or (
        thing.constructed and thing.moved and words(thing.name).isdisjoint(SCORING)
    )


def models_in(values: list[Value]) -> list[Thing]:
    return [thing for thing in things_in(values) if may_be_model(thing)]


def new_module(
    machine: Machine, site: Site, risk: Risk, parts: list[Thing], layer: str = ""
) -> Thing:
    model = Thing()
    model.is_module = model.constructed = True
    model.origin, model.risk, model.layer, model.layer_at = site, risk, layer, site
    for part in parts:
        adopt(machine, model, part)
    machine.born.append(model)
    if owner := machine.module_being_built:
        owner.adopt(model)
    return model


def adopt(machine: Machine, owner: Thing, part: Thing) -> None:
    """Make `part` a part of `owner`. The part keeps the mode that it had."""
    before = machine.modes.of(part)
    owner.adopt(part)
    if machine.modes.of(part) != before:
        machine.modes = machine.modes.keep(part, before)


def run_forward(machine: Machine, model: Thing, call: Call, subject: ast.expr) -> Thing:
    inputs = tags_of(call.values)
    use(inputs)
    if words(last_name(subject)) & ADVERSARY:
        for earlier in forwards_in(inputs):
            earlier.judged_by_adversary = True
    if machine.module_being_built:
        return Thing()  # A probe for the size of the next layer.
    event = Forward(call.site, model, subject, machine.stack, _likely_modes(machine, model))
    event.hazard = machine.modes.risk(
        model, skip_eval_parts=Mode.EVAL not in machine.modes.kinds(model)
    )
    if machine.modes.kinds(model) == {Mode.EVAL}:
        for part in machine.modes.fresh_parts(model):
            hazard = machine.modes.risk(part, skip_eval_parts=True)
            is_hidden = machine.trace.is_outline and hazard.risk is Risk.UNKNOWN
            if not part.may_be_unused and (hazard.risk is Risk.KNOWN or is_hidden):
                event.modes, event.hazard, event.late_part = machine.modes.of(part), hazard, part
    event.loops, event.grad_off = machine.loops, machine.grad_off
    event.made_up_input = bool(call.values) and MADE_UP in call.values[0].tags
    event.discarded = machine.discarded is call.site.node
    event.fed, event.rewrites = call.get(0), model.root.rewrites
    event.held_out, event.passes_before = HELD_BACK in inputs, machine.trace.backward_passes
    for setting in event.modes:
        setting.served_inference |= machine.grad_off
    for frame in machine.frames:
        if frame.since_clock is not None:
            frame.since_clock.append(event)
    machine.trace.forwards.append(event)
    kept = inputs if event.made_up_input else inputs - {MADE_UP}
    return Thing(
        without_graph(kept | {event}) if machine.grad_off else kept | {event, Graph(event)}
    )


def _likely_modes(machine: Machine, model: Thing) -> Possible:
    """After a loop, what only its every nth pass does has seldom been done last."""
    possible = machine.modes.of(model)
    running = {None, *(loop.node for loop in machine.loops)}
    likely = {
        setting: guards
        for setting, guards in possible.items()
        if setting.now_and_then_in in running
    }
    return likely if likely and {setting.mode for setting in likely} == {Mode.TRAIN} else possible


def without_graph(tags: Tags) -> Tags:
    return frozenset(tag for tag in tags if not isinstance(tag, Graph | Weights))


def use(tags: Tags) -> None:
    for event in forwards_in(tags):
        event.used = True


def compute(tags: Tags) -> Thing:
    use(tags)
    return Thing(tags)


def store(tags: Tags) -> Thing:
    use(tags)
    return Thing()


def read_out(tags: Tags) -> Thing:
    for event in forwards_in(tags):
        event.used = event.read_out = True
    return Thing(without_graph(tags))


def read_shape(tags: Tags) -> Thing:
    for event in forwards_in(tags):
        event.shape_read = True
    return Thing()


def note_comparison(sides: list[Value]) -> None:
    """Pair up two calls on one input whose results are set against each other."""
    if len(sides) < 2 or not (sides[0].tags and sides[1].tags):
        return
    for left in forwards_in(sides[0].tags - sides[1].tags):
        for right in forwards_in(sides[1].tags - sides[0].tags):
            if left.fed is right.fed:
                left.compared_with, right.compared_with = right, left


def hand_over(tags: Tags) -> None:
    use(tags)
    for event in graphs_in(tags):
        event.handed_over = True


def let_out(tags: Tags) -> None:
    use(tags)
    for event in graphs_in(tags):
        event.outlives_entry = True


def backward(machine: Machine, tags: Tags) -> None:
    machine.trace.backward_passes += 1
    for loop in machine.loops:
        loop.trains = True
    for event in forwards_in(tags):
        event.feeds_loss = True
    for event in graphs_in(tags):
        event.backpropagated = event.used = True
        machine.awaiting_step.append(event)


def make_optimizer(machine: Machine, call: Call) -> Thing:
    machine.trace.optimizers += 1
    weights = {tag for tag in tags_of(call.values) if isinstance(tag, Weights)}
    weights |= {Weights(model) for model in models_in(call.positional)}
    optimizer = Thing(frozenset(weights))
    optimizer.is_optimizer = True
    for tag in weights:
        tag.model.root.learns = True
    for thing in things_in(call.positional[:1]) if not weights else ():
        thing.learns = True
    return optimizer


def optimizer_step(machine: Machine, optimizers: list[Thing]) -> None:
    machine.trace.other_effects += 1
    updated = [tag.model for tag in tags_of(optimizers) if isinstance(tag, Weights)]
    if not updated and any(optimizer.is_optimizer for optimizer in optimizers):
        return  # It updates something else, such as an adversarial input.
    waiting, machine.awaiting_step = machine.awaiting_step, []
    for event in waiting:
        if updated and not any(model.root is event.model.root for model in updated):
            machine.awaiting_step.append(event)
            continue
        event.model.root.learns = True
        event.stepped_in = frozenset(event.modes.keys() & machine.modes.of(event.model).keys())
        event.optimizer_known = any(model in event.model.with_owners() for model in updated)


def read_clock(machine: Machine) -> None:
    machine.trace.other_effects += 1
    frame = machine.frames[-1]
    for event in frame.since_clock or ():
        event.timed = True
    frame.since_clock = []


def switch_mode(machine: Machine, model: Thing, mode: Mode, site: Site) -> None:
    owner = model.parent
    if (
        mode is not Mode.TRAIN
        and owner
        and may_be_model(owner)
        and model not in owner.parts
        and not model.origin
    ):
        # Some part that is not in view, as in `for m in net.modules(): m.eval()`.
        if Mode.EVAL not in machine.modes.kinds(owner):
            lose_track(machine, [owner])
        if model.name == "[]" and owner.is_module:
            return
    model.is_module = model.is_module or model.cls is None
    machine.set_mode(model, mode, site)
    if mode is Mode.TRAIN:
        _note_return_to_training(machine, model, site)
    elif mode is Mode.EVAL:
        _note_statistics_kept(machine, model)
    for write in machine.trace.flag_writes:
        if model in write.model.with_owners() and write.value == (mode is Mode.TRAIN):
            write.made_good = True


def _note_return_to_training(machine: Machine, model: Thing, switch: Site) -> None:
    """A `train()` after some calls shows that they were meant to run in eval mode."""
    function = machine.frames[-1].function
    for event in islice(reversed(machine.trace.forwards), _MAX_CALLS_BEFORE_TRAIN):
        if event.passes_before < machine.trace.backward_passes:
            return
        is_here = function is not None and event.functions[-1:] == [function]
        is_beside = (
            event.site.source is switch.source
            and bool(machine.loops)
            and event.loops[:1] == machine.loops[:1]
        )
        is_earlier = event.site.node.lineno < switch.node.lineno
        if (
            (is_here or (is_beside and not event.functions))
            and is_earlier
            and model in event.model.with_owners()
        ):
            event.train_follows = True


def _note_statistics_kept(machine: Machine, model: Thing) -> None:
    for event in machine.trace.forwards[-_MAX_CALLS_BEFORE_TRAIN:]:
        if event.model.root is model.root:
            event.statistics_kept = True


def lose_track(machine: Machine, models: list[Thing]) -> None:
    for model in models:
        note_unfollowed(machine, model)
        machine.modes = machine.modes.switch(model, LOST)


def note_unfollowed(machine: Machine, model: Thing) -> None:
    if machine.trace.is_outline and machine.modes.kinds(model) <= {Mode.TRAIN, Mode.FRESH}:
        machine.trace.lost_train_mode |= bool(model.weights_from or model.root.learns)


def load_weights(machine: Machine, model: Thing, site: Site) -> None:
    machine.trace.other_effects += 1
    for thing in model.with_owners():
        if thing is model or thing.is_module:
            thing.loaded = site
    # Loading a checkpoint is what a run does when it skips training, so that run's mode is the one that counts.
    possible = machine.modes.of(model)
    certain = {setting: guards for setting, guards in possible.items() if not setting.optional}
    if certain and len(certain) < len(possible):
        machine.modes = machine.modes.assign(model, certain)


def untraceable_module() -> Thing:
    model = Thing()
    model.is_module = model.untraceable = True
    return model


def record_export(machine: Machine, exporter: str, call: Call) -> Thing:
    result = untraceable_module()
    node = call.site.node
    spelled = (
        [*node.args, *(keyword.value for keyword in node.keywords)]
        if isinstance(node, ast.Call)
        else []
    )
    model = call.get(0, "model", "mod", "func", "f")
    for thing in (
        things_in([model], depth=1) if model and spelled and not machine.module_being_built else ()
    ):
        event = Export(call.site, thing, spelled[0], machine.stack, machine.modes.of(thing))
        event.hazard = machine.modes.risk(thing, skip_eval_parts=True)
        event.exporter, event.result = exporter, result
        machine.trace.exports.append(event)
    return result


def record_save(machine: Machine, call: Call) -> None:
    saved = [tag.model for tag in tags_of(call.values) if isinstance(tag, Weights)]
    for model in saved + models_in(call.values):
        _note_statistics_kept(machine, model)
    node = call.site.node
    for model in models_in(call.positional[:1]) if isinstance(node, ast.Call) and node.args else ():
        assert isinstance(node, ast.Call)
        event = Save(call.site, model, node.args[0], machine.stack, machine.modes.of(model))
        event.hazard, event.file = (
            machine.modes.risk(model, skip_eval_parts=False),
            file_name(call.get(1, "f")),
        )
        machine.trace.saves.append(event)


def file_name(path: Value | None) -> str:
    return (
        path.value.rpartition("/")[2]
        if isinstance(path, Constant | Usual) and isinstance(path.value, str)
        else ""
    )
