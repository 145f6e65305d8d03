"""Interpret `obj(...)`, and calls to methods that the linted project does not define.

These are the methods of modules, tensors, optimizers, lists and dicts. The linter's abstract
interpreter needs them to find forward calls and mode switches, which `effects` records for the
rules. A method that is not known here is opaque, and its effect is guessed from its name.

An `Object` is a value whose type is not known in advance, so the method's name decides: whatever
gets `eval()` is a module. It has a `cls` only if it is an instance of a project's class, and is
`third_party` if an installed package made it. `may_be_model` goes by its name if nothing else is
known. Its `tags` say which forward calls it was computed from, or that it is DUMMY_DATA, as from
`torch.rand`. Its member named `ANY_ITEM` stands for all its items or children. A `Default` is a
constant that a user may change. `forget_modes` silences the rules for a model.
"""

import ast

from bnfold.lint.flow import effects, trace
from bnfold.lint.flow.access import item
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.library import LIGHTNING_TRAINER, NUMBER_CONVERSIONS
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.opaque import call_opaque
from bnfold.lint.flow.values import (
    ANY_ITEM,
    DUMMY_DATA,
    NONE,
    CallSite,
    ConstantOrDefault,
    Container,
    Default,
    Object,
    Risk,
    Value,
    computed_from,
    known_truth,
    models_in,
    objects_in,
    string_in,
)
from bnfold.lint.naming import LOADING, MODE_CHANGING, OPTIMIZER, last_name, word_set, words

DEVICE_AND_TYPE_METHODS = word_set(
    "to cuda cpu half float double bfloat16 type requires_grad_ share_memory xpu npu to_empty"
)
_LISTS_CHILDREN = word_set("modules children named_modules named_children")
_ADDS_CHILD = word_set("append extend insert add_module register_module update")
# An opaque `predict` may call `eval()` itself. Methods with these words only run layers.
_RUNS_LAYERS = word_set(
    "forward encode decode encoder decoder features backbone extract generate embed sample act"
)
_RUNS_NO_LAYERS = LOADING | {"set", "get", "hook", "init"}


def call_object(interp: Interpreter, obj: Object, call: CallSite) -> Value:
    """`obj(...)`, which is a forward call if the object may be a model."""
    # Record no forward call for a layer that ignores the mode, such as `nn.Linear`, nor for the
    # mere read of a property that is named `forward`.
    if not isinstance(call.site.node, ast.Call) or (obj.is_leaf_layer and obj.risk is Risk.NONE):
        trace.note_use(call.tags)
        return computed_from(call.values)
    model_syntax = call.site.node.func
    if last_name(model_syntax) in ("forward", "__call__"):
        model_syntax = effects.receiver(call.site)
    elif last_name(model_syntax) == "map":  # `map(model, batches)`
        model_syntax = effects.first_argument(call.site)
    if obj.is_module:
        return effects.run_forward(interp, obj, call, model_syntax)

    name = last_name(model_syntax)
    if interp.module_being_built:  # In an `__init__`, this is a layer class, such as `norm_layer`.
        is_named = isinstance(model_syntax, (ast.Name, ast.Attribute))
        return call_opaque(interp, name if is_named else "", call)
    # `Model(cfg)` builds something. A single letter, or what was moved to a device, is no class.
    is_class = name[:1].isupper() and len(name) > 1 and not obj.moved_to_device
    is_pickle = obj.unpickled_from is not None
    is_candidate = obj.may_be_model or obj.moved_to_device or is_pickle or obj.root.is_module
    if is_candidate and call.values and not is_class:
        trace.note_opaque_use(call.tags)  # If it is a loss after all, a `backward()` may follow.
        return effects.run_forward(interp, obj, call, model_syntax)
    return call_opaque(interp, name, call)


def call_method(interp: Interpreter, obj: Object, name: str, call: CallSite) -> Value:
    """`obj.name(...)`, where no class of the project defines that method."""
    if name in DEVICE_AND_TYPE_METHODS:
        obj.moved_to_device = True
        return obj
    if name == "backward":
        effects.backward(interp, obj.tags | call.tags)
        return NONE
    if not obj.is_module and (DUMMY_DATA in obj.tags or trace.forwards_in(obj.tags)):
        return _call_tensor_method(obj, name, call)
    result = _call_module_method(interp, obj, name, call)
    if result:
        return result

    if name == "add_argument":  # Of argparse.
        _add_option(interp, call)
    elif name == "step" and (obj.is_optimizer or words(obj.name) & OPTIMIZER):
        effects.optimizer_step(interp, [obj, *objects_in(call.values)])
    elif name == "record":  # A CUDA event.
        effects.read_clock(interp)
    elif obj.name == LIGHTNING_TRAINER:
        for model in models_in(call.values):  # Its loops put back the mode that they found.
            model.root.updated_by_optimizer |= name == "fit"
    elif name == "module" and not call.values:
        return effects.unknown_module()  # `exported.module()`, which refuses `eval()`.
    elif name in ("values", "items") and not call.values:
        return _iterate_over(obj, with_keys=name == "items")
    elif name in ("item", "tolist") and isinstance(obj, Default):
        return obj  # Dropout rates from `torch.linspace` keep their known value.
    elif obj.tags and not (obj.is_module or obj.cls):
        return computed_from([obj, *call.values])
    else:
        return _call_opaque_method(interp, obj, name, call)
    return Object()


def _add_option(interp: Interpreter, call: CallSite) -> None:
    """Keep an argparse option's default, which says what a usual run builds."""
    flag = max(map(string_in, call.args), key=len, default="")
    name = string_in(call.kwargs.get("dest")) or flag.lstrip("-").replace("-", "_")
    given = call.kwargs.get("default")
    option = Default(given.value if isinstance(given, ConstantOrDefault) else None)
    action = string_in(call.kwargs.get("action"))
    if action in ("store_true", "store_false"):
        if_passed = action == "store_true"
        # With `store_true` and `default=True`, passing the flag changes nothing. Only a second
        # option with the same `dest` could.
        option.is_fixed = option.value is if_passed and name not in interp.options.attributes
        if option.value is None:
            option.value = not if_passed
    if option.value is not None:
        option.name = name
        interp.options.attributes[name] = option


def _call_tensor_method(tensor: Object, name: str, call: CallSite) -> Value:
    if name in ("size", "dim", "numel"):
        return trace.note_shape_read(tensor.tags)
    if name == "copy_":
        tensor.tags = call.tags
    elif name in ("update", "append", "extend", "add_"):
        tensor.tags |= call.tags  # A model's result may be a dict or a list.
    result = computed_from([tensor, *call.values])
    trace.note_use(result.tags, name)
    return trace.note_became_numbers(result.tags) if name in NUMBER_CONVERSIONS else result


def _call_module_method(
    interp: Interpreter, model: Object, name: str, call: CallSite
) -> Value | None:
    """The result of a method of `nn.Module`, or None if this is not one."""
    if name == "eval" and not call.values:
        effects.switch_mode(interp, model, Mode.EVAL, call.site)
    elif name == "train" and len(call.values) <= 1 and call.kwargs.keys() <= {"mode"}:
        wanted = known_truth(call.values[0]) if call.values else True
        mode = {True: Mode.TRAIN, False: Mode.EVAL, None: Mode.MAYBE_SWITCHED}[wanted]
        effects.switch_mode(interp, model, mode, call.site)
    elif name == "load_state_dict":
        model.is_module |= model.cls is None  # A class of the project is judged by its bases.
        # `target.load_state_dict(policy.state_dict())` makes a copy of another whole model.
        originals = {owner.root for owner in trace.owners_of_weights(call.tags)}
        if originals and model.root not in originals and not model.root.updated_by_optimizer:
            model.is_copy = True
        effects.load_weights(interp, model, call.site)
    elif name in ("parameters", "named_parameters", "state_dict"):
        model.is_module |= model.cls is None and name != "state_dict"
        return Object(frozenset({trace.Weights(model)}))
    elif name in _LISTS_CHILDREN and not call.values:
        model.is_module = True
        # `list(vgg.children())[:-1]` mostly serves to cut off a zoo model's classifier, so the
        # dropout in there is no longer sure to run.
        head = model.attributes.get("classifier")
        if "children" in name and model.architecture and isinstance(head, Object):
            head.call_chance = Risk.POSSIBLE
        return _iterate_over(model, with_keys=name.startswith("named"))
    elif name == "apply" and len(call.args) == 1 and model.may_be_model:
        interp.call(call.args[0], CallSite(call.site, [model.member(ANY_ITEM)], {}))
    elif name in _ADDS_CHILD and model.is_module:
        for child in objects_in(call.values[-1:]):
            effects.add_child(interp, model, child)
        model.is_leaf_layer = False
        model.ordered_children = None  # `model[0]` is no longer known.
    else:
        return None
    return model


def _iterate_over(obj: Object, with_keys: bool) -> Container:
    member = obj.member(ANY_ITEM)
    return Container([Container([Object(), member]) if with_keys else member], is_complete=False)


def _call_opaque_method(interp: Interpreter, obj: Object, name: str, call: CallSite) -> Value:
    if obj.name == ANY_ITEM and interp.expression_statement is call.site.node:
        obj.root.child_edits += 1  # As in `for layer in net.modules(): layer.fuse()`.
    if obj.may_be_model or obj.cls:
        if _runs_layers(interp, obj, name, call):
            if obj.cls is None or name == "forward":  # Else it may be a child that is not in view.
                return effects.run_forward(interp, obj, call, effects.receiver(call.site))
        elif words(name) & MODE_CHANGING:  # `net.predict(x)` or `net.freeze()`
            interp.record(trace.UnfollowedCall, call.site, obj, effects.receiver(call.site))
            interp.forget_modes([obj])
        elif words(name) & LOADING and obj.cls is None:
            # Many things have a bare `load`. A name such as `load_weights` marks a module.
            obj.is_module |= obj.from_constructor and name.lower() != "load"
            effects.load_weights(interp, obj, call.site)
    result = call_opaque(interp, name, call)
    if isinstance(result, Object) and result.created_at is call.site:
        result.third_party = obj.has_third_party_code  # The new object shares its maker's origin.
    return result


def _runs_layers(interp: Interpreter, model: Object, name: str, call: CallSite) -> bool:
    """Whether an opaque method, such as `model.encode(x)`, amounts to a forward call."""
    if not call.values:
        return False
    acts_like_a_module = model.is_module or model.moved_to_device
    if model.third_party and model.from_constructor and not acts_like_a_module:
        return name == "forward"  # `model = library.Tokenizer()` has an `encode` too.
    if words(name) & _RUNS_LAYERS and not words(name) & _RUNS_NO_LAYERS:
        return True
    if model.cls or model.has_third_party_code:
        return False
    # The model's class is one of the project's, so read the methods of this name in all of them.
    is_inference = interp.no_grad and interp.expression_statement is not call.site.node
    return is_inference and interp.project.method_only_runs_layers(interp.scope.source.path, name)


def call_container_method(
    interp: Interpreter, items: Container, name: str, call: CallSite
) -> Value:
    """A method of a list or dict whose contents are in view."""
    if name in ("append", "add", "insert") and call.args:
        items.add(_narrow_by_type(interp, call.args[-1]))
    elif name in ("extend", "update"):
        for argument in call.values:
            items.extend(argument)
    elif name == "items" and items.keys is not None:
        pairs = zip(items.keys, items.values, strict=True)
        return Container([Container(pair) for pair in pairs], is_complete=items.is_complete)
    elif name == "values":
        return Container(items.values, is_complete=items.is_complete)
    elif name in ("get", "pop"):
        return item(interp, items, call.get(0) or Object())
    elif name not in ("keys", "index", "count"):
        items.is_complete = False
    return computed_from([items])


def _narrow_by_type(interp: Interpreter, value: Value) -> Value:
    """In `if isinstance(m, nn.Conv2d): convs.append(m)`, `m` no longer stands for all layers.

    `interp.guards` holds the text and the outcome of each condition around this point.
    """
    if not isinstance(value, Object) or value.name != ANY_ITEM or not value.root.is_module:
        return value
    if any(holds and text.startswith(("isinstance(", "type(")) for text, holds in interp.guards):
        return value.member(ANY_ITEM)  # A new stand-in, of which no layer is known.
    return value
