"""Guess what a call does when the linter's abstract interpreter knows only the callee's name.

`load_checkpoint(model)` loads weights, `validate(model)` may switch the mode, and `build_net()`
returns a new model. If a call may switch a model, the linter marks its mode as unknown, so that no
false mistake is reported.

`words` splits a name into its words, and the names in capitals are sets of words. A `CallSite`
holds the evaluated arguments, and its `tags` are not empty if one came from a model's result or
weights. An `Object` is a value of unknown type, with a `cls` if its class is the project's. A
`Risk` is how surely a module runs a layer that depends on the mode.
"""

from bnfold.lint.flow import effects, layers, trace
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.values import (
    CallSite,
    Constant,
    Container,
    Function,
    Object,
    Risk,
    Value,
    computed_from,
    models_in,
    objects_in,
    string_in,
)
from bnfold.lint.naming import (
    BUILDING,
    EVALUATION,
    LOADING,
    MODE_CHANGING,
    MODEL,
    OPTIMIZER,
    TRAINING,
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
    """Apply the guessed effects of a call to the function `name`, and return its guessed result."""
    if name in WRAPPERS and call.args:
        return call.args[0]
    if name in PRINTERS:
        return Object()
    if name == "parse_args":
        return interp.options  # The defaults of the `add_argument` calls so far.
    name_words = words(name)
    # In `clip.load(model)`, the argument is only named like a model.
    models = [model for model in models_in(call.values) if model.is_module or name != "load"]
    names_an_optimizer = name_words & OPTIMIZER and not name_words & {"load", "save", "parse"}
    if name == "backward" or (call.tags and name_words & {"scaler", "backward"}):
        effects.backward(interp, call.tags)  # `loss_scaler(loss, optimizer)`
    elif names_an_optimizer and (call.tags or models):
        return effects.make_optimizer(interp, call)  # `create_optimizer(args, model)`
    trace.note_opaque_use(call.tags, name)  # The callee may call `backward()` on a model's result.

    if models and name in _PREPARERS:
        return call.args[0] if len(call.args) == 1 else Container(call.args)
    is_loss = "loss" in name_words and name.islower() and not name_words & BUILDING
    if is_loss and len(call.args) > 1 and call.args[0] in models and models[0].is_module:
        # `compute_loss(model, batch)` runs the model.
        model_syntax = effects.first_argument(call.site)
        return effects.run_forward(interp, models[0], call.with_args(call.args[1:]), model_syntax)
    if name_words & MODE_CHANGING or any(isinstance(value, Function) for value in call.values):
        # It may switch a model, directly, through a callback, or inside an object that holds it.
        holders = [obj for obj in objects_in(call.values) if obj.cls and not obj.is_module]
        affected = models + holders
        if name_words & EVALUATION and not name_words & TRAINING:
            # In `model.eval(); validate(model)`, the helper is not expected to change the mode.
            affected = [obj for obj in affected if interp.mode_table.modes(obj) != {Mode.EVAL}]
        interp.forget_modes(affected)
    elif name_words & LOADING:
        for model in models:
            effects.load_weights(interp, model, call.site)
    if models and name_words & LOADING:
        return models[0]  # `model = load_checkpoint(model, path)`
    return computed_from(call.values) if call.tags else _guess_result(interp, name, models, call)


def _guess_result(interp: Interpreter, name: str, models: list[Object], call: CallSite) -> Object:
    """Make the result, which may be a new model. `models` are those among the arguments."""
    name_words = words(name)
    if name == "from_pretrained":
        return layers.from_pretrained(interp, class_name="", children=models, call=call)
    # `make_net(pretrained=True)` gives loaded weights in train mode, as Lightning's loader does.
    is_pretrained = layers.is_pretrained(call) and not name_words & _CALLS_EVAL
    if is_pretrained or name == "load_from_checkpoint":
        model = effects.new_module(interp, call.site, Risk.UNKNOWN, models)
        effects.load_weights(interp, model, call.site)
        return model
    risk = layers.opaque_layer_risk(name, call) if interp.module_being_built else Risk.NONE
    if risk:  # Not NONE, as for `DropPath(0.1)` or `ResBlock(64)` in a module's `__init__`.
        return effects.new_module(interp, call.site, risk, models, [f"`{name}` at ", call.site])

    result = interp.allocate(call.site)
    is_constructor = name[:1].isupper() or name == "*"  # "*" is `models.__dict__[arch]()`.
    if is_constructor or name_words & BUILDING or (name_words & MODEL and not models):
        # `Net()` and `build_net()` give train mode, which `from_constructor` stands for. But
        # `YOLO("best.pt")` and `load_model()` read a file, and may choose a mode themselves.
        takes_a_file = isinstance(call.get(0), Constant) and string_in(call.get(0))
        result.from_constructor = not name_words & LOADING and not takes_a_file
        for model in models:
            effects.add_child(interp, result, model)
        # `add_child` marks a parent as loaded if its child is, but this wrapper may be untrained.
        result.own_load_site = None
    else:
        result.children = models  # `eval()` on it would reach them, but it is not their parent.
    # A result that is kept may wrap the one model that was passed in, so it starts in that mode.
    if len(models) == 1 and interp.expression_statement is not call.site.node:
        interp.mode_table = interp.mode_table.assign(result, interp.mode_table.switches(models[0]))
    return result
