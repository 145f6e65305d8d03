"""What a program does to a model: build, switch, run, train, load, save and export it.

Each function updates the mode table, the model's object or the trace.
"""

import ast

from bnfold.lint.flow import results
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.modes import TRAIN_MODES, UNKNOWN, Mode, Switches
from bnfold.lint.flow.operations import models_in, objects_in, string_in
from bnfold.lint.flow.trace import Export, Forward, Gradient, Save
from bnfold.lint.flow.values import (
    ANY_ITEM,
    HELD_OUT_BATCH,
    SYNTHETIC,
    CallSite,
    Object,
    Risk,
    Tags,
    Value,
    Weights,
    tags_of,
)
from bnfold.lint.naming import ADVERSARY, last_name, words
from bnfold.lint.source import Site

_RECENT_FORWARDS = 32  # How far a switch or a save looks back, which keeps the work linear.


def new_module(
    interp: Interpreter, site: Site, risk: Risk, children: list[Object], layer: str = ""
) -> Object:
    """Make a module. `layer` is what a message calls the part that depends on the mode."""
    model = Object()
    model.is_module = model.constructed = True
    model.origin = model.layer_site = site
    model.risk = risk
    model.layer = layer
    for child in children:
        add_child(interp, model, child)
    interp.allocated.append(model)
    if interp.module_being_built:
        interp.module_being_built.add_child(model)
    return model


def opaque_module() -> Object:
    """A module in an unknown mode, such as one from `torch.jit.load`."""
    model = Object()
    model.is_module = model.mode_unknown = True
    return model


def add_child(interp: Interpreter, parent: Object, child: Object) -> None:
    """Add a child. As in PyTorch it keeps its mode, and does not take its parent's."""
    switches = interp.table.switches(child)
    parent.add_child(child)
    if interp.table.switches(child) != switches:
        interp.table = interp.table.updated({child: switches})


def run_forward(interp: Interpreter, model: Object, call: CallSite, subject: ast.expr) -> Object:
    """Record a forward call, and return its tagged result."""
    tags = tags_of(call.values)
    results.use(tags)
    if words(last_name(subject)) & ADVERSARY:
        for earlier in results.forwards_in(tags):
            earlier.fed_to_adversary = True
    if interp.module_being_built:
        return Object()  # A probe for the size of the next layer.

    added_child = _child_added_after_eval(interp, model)
    judged = added_child or model
    event = Forward(call.site, model, subject, interp.stack, _likely_switches(interp, judged))
    skip_eval = Mode.EVAL not in interp.table.modes(judged)
    event.risk, event.risky_module = interp.table.riskiest(judged, skip_eval)
    event.added_child = added_child
    event.loops = interp.loops
    event.no_grad = interp.no_grad
    event.input = call.get(0)
    event.synthetic_input = SYNTHETIC in tags_of(call.values[:1])
    event.held_out = HELD_OUT_BATCH in tags
    event.discarded = interp.discarded is call.site.node
    event.earlier_edits = model.root.edits
    event.earlier_backward_passes = interp.trace.backward_passes
    interp.trace.forwards.append(event)
    for switch in event.switches:
        switch.ran_inference |= interp.no_grad
    for frame in interp.frames:
        if frame.forwards_since_clock is not None:
            frame.forwards_since_clock.append(event)

    if not event.synthetic_input:
        tags -= {SYNTHETIC}
    if interp.no_grad:
        return Object(results.detach(tags) | {event})
    return Object(tags | {event, Gradient(event)})


def _child_added_after_eval(interp: Interpreter, model: Object) -> Object | None:
    """A child with a mode-dependent layer that is in train mode, in a model in eval mode."""
    if interp.table.modes(model) != {Mode.EVAL}:
        return None
    for child in interp.table.children_never_switched(model):
        risk, _ = interp.table.riskiest(child, skip_eval=True)
        needs_full_pass = risk is Risk.UNKNOWN and interp.trace.is_partial
        if (risk is Risk.KNOWN or needs_full_pass) and not child.may_be_unused:
            return child
    return None


def _likely_switches(interp: Interpreter, model: Object) -> Switches:
    """After a loop, an `eval()` on only every nth pass has seldom been the last switch."""
    switches = interp.table.switches(model)
    running = {None, *(loop.node for loop in interp.loops)}
    likely = {one: guards for one, guards in switches.items() if one.periodic_in in running}
    if {switch.mode for switch in likely} == {Mode.TRAIN}:
        return likely
    return switches


def backward(interp: Interpreter, tags: Tags) -> None:
    interp.trace.backward_passes += 1
    for loop in interp.loops:
        loop.trains = True
    for event in results.forwards_in(tags):
        event.feeds_loss = True
    for event in results.forwards_with_gradient(tags):
        event.backpropagated = event.used = True
        interp.awaiting_step.append(event)


def make_optimizer(interp: Interpreter, call: CallSite) -> Object:
    interp.trace.optimizers += 1
    models = results.models_of_weights(tags_of(call.values)) + models_in(call.args)
    for model in models:
        model.root.learns = True
    if not models:
        for tensor in objects_in(call.args[:1]):  # Such as the image in style transfer.
            tensor.learns = True
    optimizer = Object(frozenset(map(Weights, models)))
    optimizer.is_optimizer = True
    return optimizer


def optimizer_step(interp: Interpreter, optimizers: list[Object]) -> None:
    interp.side_effects += 1
    updated = results.models_of_weights(tags_of(optimizers))
    if not updated and any(optimizer.is_optimizer for optimizer in optimizers):
        return  # It updates something else, such as an adversarial input.
    roots = {model.root for model in updated}
    waiting = interp.awaiting_step
    interp.awaiting_step = []
    for event in waiting:
        if updated and event.model.root not in roots:
            interp.awaiting_step.append(event)
            continue
        event.model.root.learns = True
        event.stepped_in = frozenset(event.switches).intersection(
            interp.table.switches(event.model)
        )
        event.has_own_optimizer = any(model in event.model.ancestry() for model in updated)


def read_clock(interp: Interpreter) -> None:
    """The forward calls between two readings in one function are timed."""
    interp.side_effects += 1
    frame = interp.frames[-1]
    for event in frame.forwards_since_clock or ():
        event.timed = True
    frame.forwards_since_clock = []


def switch_mode(interp: Interpreter, model: Object, mode: Mode, site: Site) -> None:
    """`model.train()` or `model.eval()`."""
    parent = model.parent
    is_opaque_child = parent and not model.origin and model not in parent.children
    if parent and is_opaque_child and parent.may_be_model and mode is not Mode.TRAIN:
        # As in `for m in net.modules(): m.eval()`, which may reach all the layers that matter.
        if Mode.EVAL not in interp.table.modes(parent):
            forget_modes(interp, [parent])
        if model.name == ANY_ITEM and parent.is_module:
            return
    if model.cls is None:
        model.is_module = True
    interp.set_mode(model, mode, site)
    if mode is Mode.TRAIN:
        _note_return_to_training(interp, model, site)
        return
    _note_statistics_kept(interp, model)
    for write in interp.trace.flag_writes:
        if model in write.model.ancestry():
            write.eval_follows = True


def _note_return_to_training(interp: Interpreter, model: Object, site: Site) -> None:
    """A `train()` below some forward calls shows that they were meant to run in eval mode."""
    function = interp.frames[-1].function
    for event in reversed(interp.trace.forwards[-_RECENT_FORWARDS:]):
        if event.earlier_backward_passes < interp.trace.backward_passes:
            return
        if event.functions:
            is_nearby = event.functions[-1] is function
        else:
            is_same_loop = bool(interp.loops) and event.loops[:1] == interp.loops[:1]
            is_nearby = is_same_loop and event.site.source is site.source
        is_above = event.site.node.lineno < site.node.lineno
        if is_nearby and is_above and model in event.model.ancestry():
            event.train_follows = True


def _note_statistics_kept(interp: Interpreter, model: Object) -> None:
    root = model.root
    for event in interp.trace.forwards[-_RECENT_FORWARDS:]:
        if not event.used and event.model.root is root:
            event.statistics_kept = True


def forget_modes(interp: Interpreter, models: list[Object]) -> None:
    """Opaque code may have switched these models, so nothing more is reported about them."""
    for model in models:
        note_skipped_use(interp, model)
        interp.table = interp.table.switch(model, UNKNOWN)


def note_skipped_use(interp: Interpreter, model: Object) -> None:
    """Ask for a full pass if the quick one skips code that has a trained model in train mode."""
    if interp.trace.is_partial and interp.table.modes(model) <= TRAIN_MODES:
        interp.trace.lost_train_mode |= bool(model.weights_from or model.root.learns)


def load_weights(interp: Interpreter, model: Object, site: Site) -> None:
    interp.side_effects += 1
    model.loaded_at = site
    for obj in model.ancestry():
        if obj.is_module:
            obj.loaded_at = site
    # A run that skips training loads a checkpoint, so that run's mode is the one that counts.
    switches = interp.table.switches(model)
    certain = {switch: guards for switch, guards in switches.items() if not switch.skippable}
    if certain and len(certain) < len(switches):
        interp.table = interp.table.assign(model, certain)


def record_export(interp: Interpreter, exporter: str, call: CallSite) -> Object:
    result = opaque_module()
    exported = call.get(0, "model", "mod", "func", "f")
    if exported is None or interp.module_being_built:
        return result
    for model in objects_in([exported], depth=1):
        switches = interp.table.switches(model)
        event = Export(call.site, model, first_argument(call), interp.stack, switches)
        event.risk, event.risky_module = interp.table.riskiest(model, skip_eval=True)
        event.exporter = exporter
        event.result = result
        interp.trace.exports.append(event)
    return result


def record_save(interp: Interpreter, call: CallSite) -> None:
    pickled = models_in(call.args[:1])
    for model in pickled + results.models_of_weights(tags_of(call.values)):
        _note_statistics_kept(interp, model)
    for model in pickled:
        switches = interp.table.switches(model)
        event = Save(call.site, model, first_argument(call), interp.stack, switches)
        event.risk, event.risky_module = interp.table.riskiest(model, skip_eval=False)
        event.file = file_name(call.get(1, "f"))
        interp.trace.saves.append(event)


def first_argument(call: CallSite) -> ast.expr:
    """The syntax of a call's first argument, or of the call if it has none, as with a partial."""
    match call.site.node:
        case ast.Call(args=[first, *_]) | ast.Call(keywords=[ast.keyword(value=first), *_]):
            return first
    assert isinstance(call.site.node, ast.expr)
    return call.site.node


def file_name(path: Value | None) -> str:
    return string_in(path).rpartition("/")[2]
