"""Calls to objects, and to the methods of modules, tensors and optimizers that are not on disk."""

import ast

from bnfold.lint.flow import effects, results
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.library import LIGHTNING_TRAINER
from bnfold.lint.flow.models.layers import has_plain_features
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.opaque import call_opaque
from bnfold.lint.flow.operations import derive, models_in, objects_in, truth
from bnfold.lint.flow.values import (
    ANY_ITEM,
    NONE,
    SYNTHETIC,
    CallSite,
    Container,
    Default,
    Object,
    Risk,
    Value,
    Weights,
    tags_of,
)
from bnfold.lint.naming import LOADING, MODE_CHANGING, OPTIMIZER, last_name, word_set, words

MOVES = word_set(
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
    if not isinstance(call.site.node, ast.Call):
        return derive(call.values)  # A property named `forward`.
    subject = call.site.node.func
    if isinstance(subject, ast.Attribute) and subject.attr in ("forward", "__call__"):
        subject = subject.value
    elif last_name(subject) == "map":  # `map(model, batches)`
        subject = effects.first_argument(call)
    if obj.is_layer and obj.risk is Risk.NONE:
        results.use(tags_of(call.values))
        return derive(call.values)
    if obj.is_module:
        return effects.run_forward(interp, obj, call, subject)

    name = last_name(subject)
    if interp.module_being_built:
        is_named = isinstance(subject, (ast.Name, ast.Attribute))
        return call_opaque(interp, name if is_named else "", call)
    is_class = name[:1].isupper() and len(name) > 1 and not obj.moved
    is_candidate = obj.may_be_model or obj.moved or obj.unpickled or obj.root.is_module
    if is_candidate and call.values and not is_class:
        results.pass_to_opaque_code(tags_of(call.values))  # It may be a loss after all.
        return effects.run_forward(interp, obj, call, subject)
    return call_opaque(interp, name, call)


def call_method(interp: Interpreter, obj: Object, name: str, call: CallSite) -> Value:
    """`obj.name(...)`, where no class of the project defines that method."""
    if isinstance(obj, Default) and name in ("item", "tolist"):
        return obj
    if name in MOVES:
        obj.moved = True
        return obj
    if not obj.is_module and (SYNTHETIC in obj.tags or results.forwards_in(obj.tags)):
        return _call_tensor_method(interp, obj, name, call)
    result = _call_module_method(interp, obj, name, call)
    if result:
        return result
    if obj.name == ANY_ITEM and interp.discarded is call.site.node:
        obj.root.edits += 1  # As in `for layer in net.modules(): layer.fuse()`.

    if obj.architecture == LIGHTNING_TRAINER:
        for model in models_in(call.values):  # Its loops put back the mode that they found.
            model.root.learns |= name == "fit"
    elif name == "backward":
        effects.backward(interp, tags_of([obj, *call.values]))
    elif name == "step" and (obj.is_optimizer or words(obj.name) & OPTIMIZER):
        effects.optimizer_step(interp, [obj, *objects_in(call.values)])
    elif name == "record":  # A CUDA event.
        effects.read_clock(interp)
    elif name == "module" and not call.values:
        return effects.opaque_module()  # An exported program's, which refuses `eval()`.
    elif name in ("values", "items") and not call.values:
        return _iterate_over(obj, with_keys=name == "items")
    elif obj.may_be_model or obj.cls:
        return _call_opaque_model_method(interp, obj, name, call)
    elif obj.tags:
        return derive([obj, *call.values])
    else:
        return _call_opaque_method(interp, obj, name, call)
    return Object()


def _call_tensor_method(interp: Interpreter, tensor: Object, name: str, call: CallSite) -> Value:
    if name == "backward":
        effects.backward(interp, tensor.tags)
        return NONE
    if name in ("size", "dim", "numel"):
        return results.read_shape(tensor.tags)
    if name == "copy_":
        tensor.tags = tags_of(call.values)
    elif name in ("update", "append", "extend", "add_"):
        tensor.tags |= tags_of(call.values)  # A model's result may be a dict or a list.
    tags = derive([tensor, *call.values]).tags
    if name in results.READ_OUTS:
        return results.read_out(tags)
    return results.use(tags, name)


def _call_module_method(
    interp: Interpreter, model: Object, name: str, call: CallSite
) -> Value | None:
    """The result of a method of `nn.Module`, or None if this is not one."""
    if name == "eval" and not call.values:
        effects.switch_mode(interp, model, Mode.EVAL, call.site)
    elif name == "train" and len(call.values) <= 1 and call.kwargs.keys() <= {"mode"}:
        wanted = truth(call.values[0]) if call.values else True
        mode = {True: Mode.TRAIN, False: Mode.EVAL, None: Mode.UNKNOWN}[wanted]
        effects.switch_mode(interp, model, mode, call.site)
    elif name == "load_state_dict":
        model.is_module |= model.cls is None
        sources = {source.root for source in results.models_of_weights(tags_of(call.values))}
        if sources and model.root not in sources and not model.root.learns:
            model.is_copy = True  # Such as a target network.
        effects.load_weights(interp, model, call.site)
    elif name in ("parameters", "named_parameters", "state_dict"):
        model.is_module |= model.cls is None and name != "state_dict"
        return Object(frozenset({Weights(model)}))
    elif name in _LISTS_CHILDREN and not call.values:
        model.is_module = True
        if "children" in name and has_plain_features(model):
            model.risk = min(model.risk, Risk.POSSIBLE)  # Mostly done to drop the classifier.
        return _iterate_over(model, with_keys=name.startswith("named"))
    elif name == "apply" and len(call.args) == 1 and model.may_be_model:
        interp.call(call.args[0], CallSite(call.site, [model.member(ANY_ITEM)], {}))
    elif name in _ADDS_CHILD and model.is_module:
        for child in objects_in(call.values[-1:]):
            effects.add_child(interp, model, child)
        model.is_layer = False
        model.sequence = None
    else:
        return None
    return model


def _iterate_over(obj: Object, with_keys: bool) -> Container:
    item = obj.member(ANY_ITEM)
    if with_keys:
        item = Container([Object(), item])
    return Container([item], exact=False)


def _call_opaque_model_method(
    interp: Interpreter, model: Object, name: str, call: CallSite
) -> Value:
    function = getattr(call.site.node, "func", None)
    if isinstance(function, ast.Attribute) and _runs_layers(interp, model, name, call):
        is_plain = name == "features" and has_plain_features(model)
        if not is_plain and (model.cls is None or name == "forward"):
            return effects.run_forward(interp, model, call, function.value)
    elif words(name) & MODE_CHANGING:
        effects.forget_modes(interp, [model])
    elif words(name) & LOADING and model.cls is None:
        model.is_module |= model.constructed and name.lower() != "load"
        effects.load_weights(interp, model, call.site)
    return _call_opaque_method(interp, model, name, call)


def _runs_layers(interp: Interpreter, model: Object, name: str, call: CallSite) -> bool:
    """Whether an opaque method, such as `model.encode(x)`, amounts to a forward call."""
    if not call.values:
        return False
    if model.third_party and model.constructed and not (model.is_module or model.moved):
        return name == "forward"  # Only its name says that it is a model. Tokenizers encode too.
    if words(name) & _RUNS_LAYERS and not words(name) & _RUNS_NO_LAYERS:
        return True
    if name == "classifier" and has_plain_features(model):
        return True
    if model.cls or model.has_third_party_code:
        return False
    is_inference = interp.no_grad and interp.discarded is not call.site.node
    return is_inference and interp.project.method_only_runs_layers(interp.scope.source.path, name)


def _call_opaque_method(interp: Interpreter, obj: Object, name: str, call: CallSite) -> Value:
    result = call_opaque(interp, name, call)
    if isinstance(result, Object) and result.origin is call.site:
        result.third_party = obj.has_third_party_code
    return result
