"""What a program does to a model: build, switch, run, train, load, save and export it.

The linter's abstract interpreter calls these once it knows what a call means. Each updates the
model's `Object`, the mode table or the trace, which is the list of events that the rules read.

The mode table gives each model's `switches`: the `train()` and `eval()` calls that may be in force,
each with its guards, the `if` conditions around it. A model without an entry has its parent's.
`forget_modes` marks a mode as unknown, which silences the rules for that model.

A bare `Object()` is an unknown value. A tensor's `tags` say which forward calls, or whose weights,
it came from. A model's `root` is its outermost module, and it has a `cls` if the linted project
defines its class. ANY_ITEM names the one stand-in for all its layers. A `Risk` is how surely a
layer that depends on the mode runs: NONE < UNKNOWN < POSSIBLE < CERTAIN. `riskiest` gives a model's
risk together with the layer that causes it.
"""

import ast

from bnfold.lint.flow import trace
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.modes import MAYBE_EVAL, TRAIN_BY_DEFAULT, Mode
from bnfold.lint.flow.risk import riskiest
from bnfold.lint.flow.values import (
    ANY_ITEM,
    DUMMY_DATA,
    HELD_OUT_BATCH,
    CallSite,
    Object,
    Risk,
    Tags,
    Text,
    Value,
    models_in,
    objects_in,
    string_in,
    tags_of,
)
from bnfold.lint.naming import ADVERSARY, last_name, words
from bnfold.lint.source import Site


def new_module(
    interp: Interpreter, site: Site, risk: Risk, children: list[Object], layer: Text = ()
) -> Object:
    """Make a module. `layer` is what a message calls the part that depends on the mode."""
    model = interp.allocate(site)
    model.is_module = model.from_constructor = True
    model.risk = risk
    model.layer_text = layer
    for child in children:
        add_child(interp, model, child)
    if interp.module_being_built:  # Whatever an `__init__` builds counts as that module's child.
        _adopt(interp.module_being_built, model)
    return model


def unknown_module() -> Object:
    """A module in an unknown mode, such as one from `torch.jit.load`."""
    model = Object()
    model.is_module = model.mode_unknown = True
    return model


def add_child(interp: Interpreter, parent: Object, child: Object) -> None:
    """Add a child. As in PyTorch it keeps its mode, and does not take its parent's."""
    switches = interp.mode_table.switches(child)
    _adopt(parent, child)
    if interp.mode_table.switches(child) != switches:
        interp.mode_table = interp.mode_table.updated({child: switches})


def _adopt(parent: Object, child: Object) -> None:
    if child not in parent.children and child not in parent.ancestry():
        parent.children = [*parent.children, child]
        # A module around a pretrained backbone has trained weights too.
        parent.own_load_site = parent.own_load_site or child.load_site
        set_parent(child, parent)


def set_parent(child: Object, parent: Object) -> None:
    """Set the parent, unless there is one already or that would make a cycle."""
    if child.parent is None and child not in parent.ancestry():
        child.parent = parent


def run_forward(
    interp: Interpreter, model: Object, call: CallSite, model_syntax: ast.expr
) -> Object:
    """Record a forward call, and return its tagged result."""
    tags = call.tags
    for earlier in trace.forwards_in(tags):
        earlier.result_used = True
        earlier.fed_to_adversary |= bool(words(last_name(model_syntax)) & ADVERSARY)  # In a GAN.
    if interp.module_being_built:
        return Object()  # A call in `__init__` only finds the input size of the next layer.

    event = interp.record(trace.Forward, call.site, model, model_syntax)
    late_child = _child_added_after_eval(interp, model)
    if late_child and late_child.created_at:  # The call is then judged by that child's mode.
        event.switches = TRAIN_BY_DEFAULT
        event.cause = ["a layer from ", late_child.created_at, " was added after eval mode was set"]
    event.risk, event.risky_module = riskiest(interp.mode_table, late_child or model)
    event.no_grad = interp.no_grad
    event.input = call.get(0)
    event.dummy_input = DUMMY_DATA in tags_of(call.values[:1])
    event.held_out = HELD_OUT_BATCH in tags
    event.result_discarded = interp.expression_statement is call.site.node
    for switch in event.switches:
        switch.ran_inference |= interp.no_grad

    if not event.dummy_input:
        tags -= {DUMMY_DATA}  # `net(image, noise)` gives a real result.
    if interp.no_grad:  # The event is a tag, but without a `Gradient` no `backward()` reaches it.
        return Object(trace.detach(tags) | {event})
    return Object(tags | {event, trace.Gradient(event)})


def _child_added_after_eval(interp: Interpreter, model: Object) -> Object | None:
    """The new child in `net.eval(); net.head = nn.Dropout()`, which is still in train mode."""
    if interp.mode_table.modes(model) != {Mode.EVAL}:
        return None
    for child, switches in interp.mode_table.entries.items():
        if switches != TRAIN_BY_DEFAULT or model not in child.ancestry():
            continue
        risk, _ = riskiest(interp.mode_table, child)
        # The linter's quick first pass may have skipped the child's constructor. Returning the
        # child makes the call look like a mistake, so the file is read again in full.
        was_skipped = risk is Risk.UNKNOWN and interp.trace.skipped_something
        is_surely_called = child.call_chance is Risk.CERTAIN
        if is_surely_called and (risk is Risk.CERTAIN or was_skipped):
            return child
    return None


def backward(interp: Interpreter, tags: Tags) -> None:
    """`loss.backward()`, where `tags` are those of the loss."""
    interp.trace.backward_passes += 1
    for loop in interp.loops:
        loop.has_backward = True
    for event in trace.forwards_in(tags):
        event.feeds_loss = True
    for event in trace.forwards_with_gradient(tags):
        event.backpropagated = event.result_used = True
        interp.awaiting_step.append(event)


def make_optimizer(interp: Interpreter, call: CallSite) -> Object:
    """`SGD(net.parameters())`. The result's tags say whose weights it updates."""
    interp.trace.optimizers += 1
    models = trace.owners_of_weights(call.tags) + models_in(call.args)
    # Without a model it updates a tensor, such as the image in style transfer.
    for learner in [model.root for model in models] or objects_in(call.args[:1]):
        learner.updated_by_optimizer = True
    optimizer = Object(frozenset(map(trace.Weights, models)))
    optimizer.is_optimizer = True
    return optimizer


def optimizer_step(interp: Interpreter, optimizers: list[Object]) -> None:
    """Apply a step to the backpropagated calls of its models, or to all if those are not known."""
    updated = trace.owners_of_weights(tags_of(optimizers))
    if not updated and any(optimizer.is_optimizer for optimizer in optimizers):
        return  # It updates something else, such as an adversarial input.
    roots = {model.root for model in updated}
    waiting = interp.awaiting_step
    interp.awaiting_step = []
    for event in waiting:
        if updated and event.model.root not in roots:
            interp.awaiting_step.append(event)
            continue
        event.model.root.updated_by_optimizer = True
        in_force = interp.mode_table.switches(event.model)
        event.switches_at_step = frozenset(event.switches.keys() & in_force)
        event.optimizer_has_its_parameters = not set(updated).isdisjoint(event.model.ancestry())


def read_clock(interp: Interpreter) -> None:
    """`time.time()` or the like. The forward calls between two in one function are timed."""
    frame = interp.frames[-1]
    if frame.events_before_clock is not None:
        for event in interp.trace.events[frame.events_before_clock :]:
            if isinstance(event, trace.Forward):
                event.timed = True
    frame.events_before_clock = len(interp.trace.events)


def switch_mode(interp: Interpreter, model: Object, mode: Mode, site: Site) -> None:
    """`model.train()` or `model.eval()`."""
    parent = model.parent
    # It was reached through its parent, as with `net.bn` or `net.modules()`, but never seen built.
    is_unknown_part = parent and not model.created_at and model not in parent.children
    if parent and is_unknown_part and parent.may_be_model and mode is not Mode.TRAIN:
        # `for m in net.modules(): m.eval()` may reach all the layers that matter, or only some. So
        # the mode of `net` is no longer known, and the stand-in for all its layers gets none.
        if Mode.EVAL not in interp.mode_table.modes(parent):
            interp.forget_modes([parent])
        if model.name == ANY_ITEM and parent.is_module:
            return
    model.is_module |= model.cls is None  # A class of the project is judged by its bases.
    interp.set_mode(model, mode, site)
    interp.record(trace.ModeChange, site, model, receiver(site))


def clear_training_flag(interp: Interpreter, model: Object, target: ast.Attribute) -> None:
    """Record `model.training = False`, unless it is the model's own way to keep its mode."""
    function = interp.frames[-1].function
    if model in interp.constructing or (function and function.name in ("train", "eval")):
        return  # `self.training = False` in its `__init__`, `train` or `eval`.
    if not model.may_be_model or interp.mode_table.modes(model) & MAYBE_EVAL:
        return
    # Unlike `eval()`, the assignment leaves the children in train mode, so only their risks count.
    # For a library's model the children are not listed, and its own risk stands for them.
    risks = [riskiest(interp.mode_table, child) for child in model.children]
    if model.cls is None and not model.is_leaf_layer and model.name != ANY_ITEM:
        risks.append((model.risk, model))
    if risks:
        event = interp.record(trace.FlagWrite, interp.site(target), model, target.value)
        event.risk, event.risky_module = max(risks, key=lambda pair: pair[0])
    interp.forget_modes([model])  # A later inference is the same mistake, so say it only once.


def load_weights(interp: Interpreter, model: Object, site: Site) -> None:
    """Note that a model, and each module around it, now has loaded weights."""
    for obj in model.ancestry():
        if obj.is_module or obj is model:
            obj.own_load_site = site
    # Scripts often train only `if args.train`, then load a checkpoint and test. The `eval()` of the
    # validation does not protect a run that skips training, so drop it if another mode is possible.
    switches = interp.mode_table.switches(model)
    kept = {
        switch: guards
        for switch, guards in switches.items()
        if not (switch.mode is Mode.EVAL and switch.ran_inference)
    }
    if kept and len(kept) < len(switches):
        interp.mode_table = interp.mode_table.assign(model, kept)


def export(interp: Interpreter, exporter: str, call: CallSite) -> Object:
    """Record `torch.jit.trace` or the like, unless a module's `__init__` traces its own part."""
    result = unknown_module()
    if interp.module_being_built:
        return result
    for model in objects_in(call.values[:1], depth=1):
        event = interp.record(trace.Export, call.site, model, first_argument(call.site))
        event.risk, event.risky_module = riskiest(interp.mode_table, model)
        event.exporter = exporter
        event.result = result
    return result


def save(interp: Interpreter, call: CallSite) -> None:
    """Record `torch.save` of a model's weights, or of a whole model, which keeps its mode."""
    for model in trace.owners_of_weights(call.tags):
        interp.record(trace.Save, call.site, model, first_argument(call.site))
    for model in models_in(call.args[:1]):
        event = interp.record(trace.Save, call.site, model, first_argument(call.site))
        event.risk, event.risky_module = riskiest(interp.mode_table, model)
        event.pickled_to = file_name(call.get(1, "f"))


def receiver(site: Site) -> ast.expr:
    """The syntax of `net` in `net.method()`. Any other expression stands for itself."""
    match site.node:
        case ast.Call(func=ast.Attribute(value=node)) | (ast.expr() as node):
            return node
    raise AssertionError("a call's site is an expression")


def first_argument(site: Site) -> ast.expr:
    """The syntax of a call's first argument, if it has one. A partial may supply it instead."""
    match site.node:
        case ast.Call(args=[first, *_]) | ast.Call(keywords=[ast.keyword(value=first), *_]):
            return first
    return receiver(site)


def file_name(path: Value | None) -> str:
    return string_in(path).rpartition("/")[2]
