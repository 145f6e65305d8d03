"""Guess what a call does when only the callee's name is known.

`load_checkpoint(model)` loads weights, `validate(model)` may switch the mode, and `build_net()`
returns a new model. When in doubt the mode becomes unknown, which silences the rules.
"""

from bnfold.lint.flow import effects, results
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.models import layers, zoos
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.operations import derive, models_in, objects_in, string_in
from bnfold.lint.flow.values import (
    CallSite,
    Constant,
    Container,
    Default,
    Function,
    Object,
    Risk,
    Value,
    tags_of,
)
from bnfold.lint.naming import (
    BUILDING,
    EVALUATION,
    LOADING,
    MODE_CHANGING,
    MODEL,
    OPTIMIZER,
    TRAINING,
    Words,
    word_set,
    words,
)

# These return their first argument, or something that shares its mode.
WRAPPERS = word_set(
    "DataParallel DistributedDataParallel DDP FSDP FullyShardedDataParallel MMDataParallel "
    "DataParallelWithCallback convert_sync_batchnorm convert_syncbn_model convert_model "
    "spectral_norm weight_norm tqdm to_device to_cuda to_gpu"
)
# Printing a result does not count as using it, since shape probes do that too.
PRINTERS = word_set("print format info debug pprint repr str make_dot")
# As in Accelerate, Apex and Fabric, these return all their arguments, wrapped.
_PREPARERS = word_set("prepare initialize setup prepare_model unwrap_model")
# With `pretrained=True`, these return a model that they have put in eval mode.
_CALLS_EVAL = LOADING | word_set("lpips loss metric transforms detector yolo attempt")


def call_opaque(interp: Interpreter, name: str, call: CallSite) -> Value:
    if name in WRAPPERS and call.args:
        return call.args[0]
    if name in PRINTERS:
        return Object()
    if name == "parse_args":
        return _parsed_options(interp)
    found = words(name)
    tags = tags_of(call.values)
    models = models_in(call.values)
    if name in ("backward", "manual_backward") or (tags and found & {"scaler", "backward"}):
        effects.backward(interp, tags)
    elif found & OPTIMIZER and not found & {"load", "save", "parse"} and (tags or models):
        return effects.make_optimizer(interp, call)
    if name == "add_graph":
        for obj in objects_in(call.values):
            obj.displayed = True
    results.pass_to_opaque_code(tags, name)

    if models and name in _PREPARERS:
        return call.args[0] if len(call.args) == 1 else Container(call.args)
    is_loss = "loss" in found and name.islower() and not found & BUILDING
    if is_loss and len(call.args) > 1 and call.args[0] in models and models[0].is_module:
        # `compute_loss(model, batch)` runs the model.
        subject = effects.first_argument(call)
        return effects.run_forward(interp, models[0], call.without_first(), subject)
    _guess_effect(interp, found, models, call)
    if models and found & LOADING:
        return models[0]
    if tags:
        return derive(call.values)
    return _guess_result(interp, name, models, call)


def _parsed_options(interp: Interpreter) -> Object:
    namespace = Object()
    for name, (default, is_fixed) in interp.options.items():
        option = namespace.attributes[name] = Default(default)
        option.name = name
        option.parent = namespace
        option.is_fixed = is_fixed
    return namespace


def _guess_effect(interp: Interpreter, found: Words, models: list[Object], call: CallSite) -> None:
    is_training_step = "train" in found and found & {"epoch", "step", "batch"}
    if is_training_step and not found & {"eval", "val", "test"}:
        for model in models[:1]:
            model.root.learns = True
            effects.switch_mode(interp, model, Mode.TRAIN, call.site)
    elif found & MODE_CHANGING or any(isinstance(value, Function) for value in call.values):
        if found & EVALUATION and not found & TRAINING:
            # A caller that has just called `eval()` does not expect the helper to set the mode.
            models = [model for model in models if interp.table.modes(model) != {Mode.EVAL}]
        holders = [obj for obj in objects_in(call.values) if obj.cls and not obj.is_module]
        effects.forget_modes(interp, models + holders)
    elif found & LOADING:
        for model in models:
            effects.load_weights(interp, model, call.site)


def _guess_result(interp: Interpreter, name: str, models: list[Object], call: CallSite) -> Object:
    found = words(name)
    if name == "from_pretrained":
        return zoos.from_pretrained(interp, "", models, call)
    if name == "load_from_checkpoint" or (zoos.is_pretrained(call) and not found & _CALLS_EVAL):
        model = effects.new_module(interp, call.site, Risk.UNKNOWN, models)
        effects.load_weights(interp, model, call.site)
        return model
    risk = layers.opaque_layer_risk(name, call) if interp.module_being_built else Risk.NONE
    if risk:
        return effects.new_module(interp, call.site, risk, models, f"`{name}`")

    result = Object()
    result.origin = call.site
    interp.allocated.append(result)
    is_constructor = name[:1].isupper() or name == "*"
    if is_constructor or found & BUILDING or (found & MODEL and not models):
        # `YOLO("best.pt")` and its like load a file and choose a mode by themselves.
        takes_a_file = isinstance(call.get(0), Constant) and string_in(call.get(0))
        result.constructed = not found & LOADING and not takes_a_file
        for model in models:
            effects.add_child(interp, result, model)
        result.loaded_at = None
    else:
        result.children = models  # `eval()` on it would reach them, but it is not their parent.
    if len(models) == 1 and interp.discarded is not call.site.node:
        interp.table = interp.table.assign(result, interp.table.switches(models[0]))
    return result
