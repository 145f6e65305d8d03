"""Methods of objects whose class is not on disk: modules, tensors, optimizers and containers."""

from __future__ import annotations

import ast

from bnfold.lint.flow import effects
from bnfold.lint.flow.library import LIGHTNING_TRAINER, call_unseen, note_purpose
from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.models import layers
from bnfold.lint.flow.models.catalogue import only_runs_layers
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.operations import derive, either, soften, things_in, truth
from bnfold.lint.flow.trace import Forward
from bnfold.lint.flow.values import (
    MADE_UP,
    NONE,
    Call,
    Constant,
    Items,
    Risk,
    Thing,
    Usual,
    Value,
    Weights,
    tags_of,
)
from bnfold.lint.vocabulary import LOADING, MODE_CHANGING, OPTIMIZER, last_name, vocabulary, words

RETURN_SELF = vocabulary(
    "to cuda cpu half float double bfloat16 type requires_grad_ share_memory xpu npu to_empty"
)
_PART_LISTS = vocabulary("modules children named_modules named_children")
_ADD_PART = vocabulary("append extend insert add_module register_module update")
_SHAPE_READS = vocabulary("size dim numel")
# On a class that is not in view, `predict` may call `eval()` itself. These names run layers and nothing else.
_RUNS_LAYERS = vocabulary(
    "forward encode decode encoder decoder features backbone extract generate embed sample act"
)


def call_method(machine: Machine, thing: Thing, name: str, call: Call) -> Value:
    if isinstance(thing, Usual) and name in ("item", "tolist"):
        return thing
    if name in RETURN_SELF:
        thing.moved = True
        return thing
    if not thing.is_module and any(
        isinstance(tag, Forward) or tag is MADE_UP for tag in thing.tags
    ):
        return _tensor_method(machine, thing, name, call)
    if (result := _module_method(machine, thing, name, call)) is not None:
        return result
    if thing.name == "[]" and machine.discarded is call.site.node:
        thing.root.rewrites += 1  # As in `for layer in net.modules(): layer.fuse()`.
    if thing.family == LIGHTNING_TRAINER:
        for model in effects.models_in(call.values):  # Its loops put back the mode that they found.
            model.root.learns |= name == "fit"
    elif name == "backward":
        effects.backward(machine, tags_of([thing, *call.values]))
    elif name == "step" and (thing.is_optimizer or words(thing.name) & OPTIMIZER):
        effects.optimizer_step(machine, [thing, *things_in(call.values)])
    elif name == "module" and not call.values:
        return effects.untraceable_module()  # An exported program's, which refuses `eval()`.
    elif name == "record":
        effects.read_clock(machine)
    elif name in ("values", "items") and not call.values:
        return _view(name, Thing(), thing.member("[]"))
    elif effects.may_be_model(thing) or thing.cls:
        return _unknown_model_method(machine, thing, name, call)
    elif thing.tags:
        return derive([thing, *call.values])
    else:
        return _made_by(thing, call_unseen(machine, name, call), call)
    return Thing()


def _tensor_method(machine: Machine, thing: Thing, name: str, call: Call) -> Value:
    if name == "backward":
        effects.backward(machine, thing.tags)
        return NONE
    if name in _SHAPE_READS:
        return effects.read_shape(thing.tags)
    if name == "copy_":
        thing.tags = tags_of(call.values)
    elif name in ("update", "append", "extend", "add_"):
        thing.tags |= tags_of(call.values)  # A model's result may be a dict or a list.
    result = derive([thing, *call.values])
    if name in effects.READ_OUTS:
        return effects.read_out(result.tags)
    note_purpose(name, [result])
    effects.use(result.tags)
    return result


def _module_method(machine: Machine, model: Thing, name: str, call: Call) -> Value | None:
    if name == "eval" and not call.values:
        effects.switch_mode(machine, model, Mode.EVAL, call.site)
    elif name == "train" and len(call.values) <= 1 and call.named.keys() <= {"mode"}:
        wanted = truth(call.values[0]) if call.values else True
        effects.switch_mode(
            machine, model, {True: Mode.TRAIN, False: Mode.EVAL, None: Mode.LOST}[wanted], call.site
        )
    elif name == "load_state_dict":
        model.is_module = model.is_module or model.cls is None
        sources = {tag.model.root for tag in tags_of(call.values[:1]) if isinstance(tag, Weights)}
        if sources and model.root not in sources and not model.root.learns:
            model.is_copy = True
        effects.load_weights(machine, model, call.site)
    elif name in ("parameters", "named_parameters", "state_dict"):
        model.is_module = model.is_module or (model.cls is None and name != "state_dict")
        return Thing(frozenset({Weights(model)}))
    elif name in _PART_LISTS and not call.values:
        model.is_module = True
        if "children" in name and layers.has_plain_features(model.family):
            model.risk = min(
                model.risk, Risk.POSSIBLE
            )  # It is taken apart, mostly to leave the classifier behind.
        parts = Items([model.member("[]")], exact=False)
        return _view("items", Thing(), parts.values[0]) if name.startswith("named") else parts
    elif name == "apply" and len(call.positional) == 1 and effects.may_be_model(model):
        machine.call(call.positional[0], Call(call.site, [model.member("[]")], {}))
    elif name in _ADD_PART and model.is_module:
        for part in things_in(call.values[-1:]):
            effects.adopt(machine, model, part)
        model.is_layer, model.sequence = False, None
    else:
        return None
    return model


def _unknown_model_method(machine: Machine, model: Thing, name: str, call: Call) -> Value:
    found, node = words(name), call.site.node
    runs_layers = bool(found & _RUNS_LAYERS) and not found & (
        LOADING | {"set", "get", "hook", "init"}
    )
    runs_layers = runs_layers or (name == "classifier" and layers.has_plain_features(model.family))
    if (
        not runs_layers
        and model.cls is None
        and not model.is_foreign
        and machine.grad_off
        and call.values
    ):
        is_for_its_result = machine.discarded is not node and not found & LOADING
        runs_layers = is_for_its_result and only_runs_layers(
            machine.project, machine.scope.source.path, name
        )
    if (
        model.foreign
        and model.constructed
        and not (model.is_module or model.moved)
        and name != "forward"
    ):
        runs_layers = (
            False  # Only its name says that it is a model, and tokenizers encode and decode too.
        )
    if (
        runs_layers
        and call.values
        and isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
    ):
        is_plain = name == "features" and layers.has_plain_features(model.family)
        if not is_plain and (model.cls is None or name == "forward"):
            return effects.run_forward(machine, model, call, node.func.value)
    elif found & MODE_CHANGING or name == "unfreeze":
        effects.lose_track(machine, [model])
    elif found & LOADING and model.cls is None:
        model.is_module = model.is_module or (model.constructed and name.lower() != "load")
        effects.load_weights(machine, model, call.site)
    return _made_by(model, call_unseen(machine, name, call), call)


def _made_by(maker: Thing, result: Value, call: Call) -> Value:
    if isinstance(result, Thing) and result.origin is call.site:
        result.foreign = maker.is_foreign
    return result


def call_thing(machine: Machine, thing: Thing, call: Call) -> Value:
    node = call.site.node
    subject = node.func if isinstance(node, ast.Call) else None
    if subject is None:
        return derive(call.values)
    if isinstance(subject, ast.Attribute) and subject.attr == "forward":
        subject = subject.value
    name = last_name(subject)
    if thing.is_module and thing.is_layer and thing.risk is Risk.NONE:
        effects.use(tags_of(call.values))
        return derive(call.values)
    is_factory = name[:1].isupper() and len(name) > 1 and not thing.moved
    is_candidate = (
        effects.may_be_model(thing) or thing.moved or thing.unpickled or thing.root.is_module
    )
    if machine.module_being_built and not thing.is_module:
        return call_unseen(
            machine, name if isinstance(subject, ast.Name | ast.Attribute) else "", call
        )
    if thing.is_module or (is_candidate and not is_factory and (call.values or call.is_open)):
        result = effects.run_forward(machine, thing, call, subject)
        if not thing.is_module:
            effects.hand_over(tags_of(call.values))
        return result
    return call_unseen(machine, name, call)


def call_items_method(items: Items, name: str, call: Call) -> Value:
    if name in ("append", "add", "insert") and call.positional:
        items.add(call.positional[-1])
    elif name in ("extend", "update"):
        for value in call.values:
            for item in value.values if isinstance(value, Items) else [value]:
                items.add(item)
    elif name == "items" and items.keys is not None:
        return Items(
            [Items(pair) for pair in zip(items.keys, items.values, strict=True)], exact=items.exact
        )
    elif name == "values":
        return Items(items.values, exact=items.exact)
    elif name in ("get", "pop"):
        return pick(items, call.get(0) or Thing())
    else:
        items.exact = items.exact and name in ("keys", "index", "count")
        return derive([items])
    return NONE


def pick(items: Items, index: Value) -> Value:
    if isinstance(index, Constant):
        for key, value in zip(reversed(items.keys or []), reversed(items.values), strict=False):
            if isinstance(key, Constant) and key.value == index.value:
                return soften(value)
        count = len(items.values)
        if (
            items.keys is None
            and items.exact
            and isinstance(index.value, int)
            and -count <= index.value < count
        ):
            return items.values[index.value]
    return any_of(items)


def any_of(items: Items) -> Value:
    # A lone constant is seldom all that a container ever holds.
    found = [value for value in items.values if not isinstance(value, Constant)]
    if not found and items.exact and items.values and not any(map(truth, items.values)):
        return soften(items.values[0])
    return either(found) if found else Thing(items.tags)


def _view(name: str, key: Value, value: Value) -> Items:
    return Items([Items([key, value]) if name == "items" else value], exact=False)
