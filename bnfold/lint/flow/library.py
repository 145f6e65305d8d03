"""For the linter's abstract interpreter: calls to builtins and installed packages, by dotted name.

PyTorch, the model zoos, the standard library and the numeric packages are known. Any other call is
opaque: its effect is guessed from its name. The package "local" is project code that was not found.

Arguments and results are abstract values: a `Container` for a list or dict, a `Default` for a
constant that a user may change, and an `Object` for the unknown. Their `tags` say which forward
calls they came from. `effects` records what is done to a model, and `trace` what becomes of its
results. From that the lint rules tell an evaluation, which needs eval mode, from training or a
shape probe. A module's risk is how surely it runs a layer that depends on the train/eval mode.
"""

import sys

from bnfold.lint.flow import effects, layers, trace
from bnfold.lint.flow.access import attribute, item, loop_item, set_attribute
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.opaque import PRINTERS, WRAPPERS, call_opaque
from bnfold.lint.flow.risk import riskiest
from bnfold.lint.flow.values import (
    ANY_ITEM,
    DUMMY_DATA,
    CallSite,
    Constant,
    ConstantOrDefault,
    Container,
    Default,
    External,
    Object,
    Partial,
    Value,
    computed_from,
    known_truth,
    models_in,
    one_of,
    string_in,
)
from bnfold.lint.naming import word_set

LIGHTNING_TRAINER = "lightning.Trainer"
# Methods and functions that turn a result into numbers or labels.
NUMBER_CONVERSIONS = word_set("item numpy tolist argmax argmin argsort topk eq detach data")

_COMPILERS = word_set(
    "torch.compile torch.jit.script torch.fx.symbolic_trace torch._dynamo.optimize"
)
_EXPORTERS = word_set(
    "torch.jit.trace torch.jit.trace_module torch.export.export torch.onnx.export "
    "torch.onnx.dynamo_export"
)
# Arguments that only the older ONNX exporter has.
_OLD_ONNX_ARGUMENTS = word_set(
    "training example_outputs enable_onnx_checker strip_doc_string use_external_data_format "
    "_retain_param_name"
)
_MAKES_DUMMY_DATA = word_set(
    "rand randn randint zeros ones empty full rand_like randn_like normal uniform"
)
_CLOCKS = word_set(
    "time perf_counter monotonic process_time default_timer now perf_counter_ns time_ns"
)
_COMPARISONS = word_set("allclose isclose assert_close assert_allclose equal dist")
_NUMERIC_PACKAGES = word_set("numpy cv2 sklearn scipy matplotlib pandas PIL skimage")
# These packages leave a model's mode alone, except in the functions below, which may run a callback
# or switch a mode. Their effect is guessed, as that of unknown code is.
_HARMLESS = sys.stdlib_module_names | _NUMERIC_PACKAGES | {"torch", "torchvision", "wandb", "tqdm"}
_NOT_HARMLESS = word_set("Thread Process spawn prepare update_bn export")


def call_external(interp: Interpreter, path: str, call: CallSite) -> Value:
    """Apply the effects of a call to `path`, such as "torch.load", and return its result."""
    package = path.partition(".")[0]
    name = path.rpartition(".")[2]
    if call.args and (name in WRAPPERS or path in _COMPILERS):
        return call.args[0]  # `DataParallel(net)` and `torch.compile(net)` share the mode of `net`.
    if name in _MAKES_DUMMY_DATA and package in ("torch", "numpy"):
        return Object(frozenset({DUMMY_DATA}))
    if package in ("keras", "tensorflow"):  # Their models have no train/eval mode.
        trace.note_became_numbers(call.tags)
        return effects.unknown_module()
    if name == "Trainer" and "lightning" in package:
        return Object(name=LIGHTNING_TRAINER)  # Calls of its methods look for this name.

    if package in sys.stdlib_module_names:
        result = _call_standard_library(interp, package, name, call)
    elif package == "torch":
        result = _call_torch(interp, path, name, call)
    else:
        result = layers.call_zoo(interp, path, name, call)
    if result is None and package in _HARMLESS and name not in _NOT_HARMLESS:
        return _compute(package, name, call)
    result = result or call_opaque(interp, name, call)
    if isinstance(result, Object) and result.created_at is call.site:
        # The call made a new object. If it is a library's model, the linter must not guess its
        # layers from the project's own models.
        result.third_party = package not in ("local", "copy")
    return result


def _compute(package: str, name: str, call: CallSite) -> Value:
    """A function that does nothing to a model, though it may use a model's result."""
    if not call.tags:
        return Object()
    if name in ("len", "type", "isinstance"):
        return trace.note_shape_read(call.tags)
    if name in _COMPARISONS and len(call.args) >= 2:
        # `allclose(before, after)` may check that a fusion left the output as it was.
        trace.note_comparison(call.args[0], call.args[1])
    if name not in PRINTERS:  # Printing does not count as a use, since shape probes print too.
        trace.note_use(call.tags, name)
    result = computed_from(call.values)
    makes_numbers = name in NUMBER_CONVERSIONS or name in ("int", "float", "save", "save_image")
    if makes_numbers or package in _NUMERIC_PACKAGES:
        return trace.note_became_numbers(result.tags)
    return result


def _call_standard_library(
    interp: Interpreter, package: str, name: str, call: CallSite
) -> Value | None:
    """Follow a model or a dropout rate through a call. None means an ordinary result."""
    match name, call.args:
        case "float" | "int" | "bool", [Constant(value=int() | float()) | Default() as number]:
            return number
        case "dict" | "OrderedDict", []:
            return Container(call.values, [Constant(key) for key in call.kwargs])
        case "list", []:
            return Container([])
        case "OrderedDict" | "copy" | "deepcopy", [Container() as items]:
            return Container(items.values, items.keys, items.is_complete)
        case "list" | "tuple" | "reversed" | "sorted" | "iter", [Container() as items]:
            return Container(items.values, is_complete=items.is_complete and not items.keys)
        # In these three results, one typical item stands for all, so they are not complete.
        case "enumerate", [items, *_]:
            return Container([Container([Object(), loop_item(items)])], is_complete=False)
        case "zip", [_, *_]:
            row = Container([loop_item(items) for items in call.args])
            return Container([row], is_complete=False)
        case "map", [function, items, *_]:
            mapped = interp.call(function, call.with_args([loop_item(items)]))
            return Container([mapped], is_complete=False)
        case "partial", [function, *args]:
            return Partial(function, args, call.kwargs)
        case "isinstance", [Object(is_module=True), External(name="torch.nn.Module")]:
            return Constant(True)
        case "getattr", [owner, key, *_]:
            return _getattr(interp, owner, key, call)
        case "setattr", [Object() as owner, key, value]:
            set_attribute(interp, owner, string_in(key) or ANY_ITEM, value)
        case "copy" | "deepcopy", [Object(may_be_model=True) as model]:
            return _copy(interp, model, call)
        case "import_module", _:
            return External("local.*")  # Some module of the project.
        case "exit" | "quit", _:
            interp.end_path()
        case _ if name in _CLOCKS and package in ("time", "timeit", "datetime"):
            effects.read_clock(interp)
    return None


def _getattr(interp: Interpreter, owner: Value, key: Value, call: CallSite) -> Value:
    if isinstance(key, Constant) and isinstance(key.value, str):
        if key.value in ("train", "eval"):
            interp.forget_modes(models_in([owner]))  # The mode is now unknown.
        return attribute(interp, owner, key.value, call.site.node)
    if isinstance(owner, Object) and owner.cls:
        # `getattr(self, name)` may give any attribute, but only the models among them matter.
        return one_of(models_in(owner.attributes.values()))
    return item(interp, owner, key)


def _copy(interp: Interpreter, original: Object, call: CallSite) -> Object:
    """`deepcopy(net)`. The copy is one object with no children, and has their highest risk."""
    risk, risky_module = riskiest(interp.mode_table, original)
    copy = effects.new_module(interp, call.site, risk, children=[], layer=risky_module.layer_text)
    copy.is_copy = True  # It may be a teacher or a moving average, which the rules allow for.
    copy.cls = original.cls
    copy.own_load_site = original.load_site  # where its weights came from a file
    copy.given_to_entry_point = original.given_to_entry_point  # it came from an unseen caller
    copy.updated_by_optimizer = original.root.updated_by_optimizer
    if not interp.module_being_built:  # In an `__init__`, it follows the module around it.
        interp.mode_table = interp.mode_table.assign(copy, interp.mode_table.switches(original))
    return copy


def _call_torch(interp: Interpreter, path: str, name: str, call: CallSite) -> Value | None:
    """Apply a PyTorch function's effects. Return None if its result is an ordinary value."""
    is_class = name[:1].isupper() and not name.startswith(("Parameter", "Buffer", "Uninitialized"))
    if is_class and path.startswith("torch.nn."):
        return layers.build_torch_module(interp, name, call)
    is_optimizer = path.startswith("torch.optim.") and not name.islower()
    if is_optimizer and "scheduler" not in path and "swa" not in path:
        return effects.make_optimizer(interp, call)
    if path in _EXPORTERS and not (path == "torch.onnx.export" and _is_old_onnx_exporter(call)):
        return effects.export(interp, path, call)

    mode = call.get(0, "mode")  # Of `inference_mode` and `set_grad_enabled`.
    end = call.get(1, "end")  # Of `linspace`.
    match path.removeprefix("torch.").removeprefix("autograd."):
        case "load":
            loaded = interp.allocate(call.site)
            loaded.unpickled_from = effects.file_name(call.get(0, "f"))
            return loaded
        case "hub.load":
            return layers.load_from_hub(interp, call)
        case "jit.load" | "export.load":
            return effects.unknown_module()
        case "linspace" if isinstance(end, ConstantOrDefault):
            return Default(end.value)  # Dropout rates that grow with depth, up to this one.
        case "backward" | "grad":
            effects.backward(interp, call.tags)
        case "save":
            effects.save(interp, call)
        case "no_grad" | "inference_mode":  # the end of the `with` or the function restores it
            interp.no_grad = mode is None or known_truth(mode) is True
        case "enable_grad" | "set_grad_enabled":
            interp.no_grad = known_truth(mode) is False
    return None


def _is_old_onnx_exporter(call: CallSite) -> bool:
    """Whether `torch.onnx.export` may use the older exporter, which switches to eval mode."""
    if "dynamo" in call.kwargs:
        return known_truth(call.kwargs["dynamo"]) is not True
    return call.has_unknown_args or not _OLD_ONNX_ARGUMENTS.isdisjoint(call.kwargs)
