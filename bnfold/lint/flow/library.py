"""Calls to functions of installed packages, by their dotted names.

PyTorch, the model zoos, the standard library and the numeric packages are known. Any other call is
opaque.
"""

import sys

from bnfold.lint.flow import effects, results
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.models import layers, zoos
from bnfold.lint.flow.opaque import PRINTERS, WRAPPERS, call_opaque
from bnfold.lint.flow.operations import derive, objects_in, truth
from bnfold.lint.flow.values import (
    SYNTHETIC,
    CallSite,
    Container,
    Default,
    External,
    Known,
    Object,
    Partial,
    Value,
    tags_of,
)
from bnfold.lint.naming import word_set

LIGHTNING_TRAINER = "lightning.Trainer"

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
_SYNTHETIC = word_set(
    "rand randn randint zeros ones empty full rand_like randn_like normal uniform"
)
_CLOCKS = word_set(
    "time perf_counter monotonic process_time default_timer now perf_counter_ns time_ns"
)
_COMPARISONS = word_set("allclose isclose assert_close assert_allclose equal dist")
_READ_OUTS = results.READ_OUTS | {"int", "float", "save", "save_image"}
_NUMERIC_PACKAGES = word_set("numpy cv2 sklearn scipy matplotlib pandas PIL skimage")
# These packages leave a model's mode alone, except in the functions below.
_HARMLESS = sys.stdlib_module_names | _NUMERIC_PACKAGES | {"torch", "torchvision", "wandb", "tqdm"}
_NOT_HARMLESS = word_set("Thread Process spawn prepare update_bn export")


def call_external(interp: Interpreter, path: str, call: CallSite) -> Value:
    result = _call(interp, path, call)
    if isinstance(result, Object) and result.origin is call.site:
        result.third_party = not path.startswith(("local.", "copy."))
    return result


def _call(interp: Interpreter, path: str, call: CallSite) -> Value:
    package = path.partition(".")[0]
    name = path.rpartition(".")[2]
    if call.args and (name in WRAPPERS or path in _COMPILERS):
        return call.args[0]
    if name in _SYNTHETIC and package in ("torch", "numpy"):
        return Object(frozenset({SYNTHETIC}))
    if package in ("keras", "tensorflow"):
        results.read_out(tags_of(call.values))
        return effects.opaque_module()
    result = _call_torch(interp, path, name, call) if package == "torch" else None
    result = result or zoos.call_zoo(interp, path, name, call)
    if result:
        return result
    if name == "Trainer" and "lightning" in package:
        trainer = Object()
        trainer.architecture = LIGHTNING_TRAINER
        return trainer
    if package not in _HARMLESS or name in _NOT_HARMLESS:
        return call_opaque(interp, name, call)

    if path == "importlib.import_module":
        return External("local.*")
    if path in ("copy.deepcopy", "copy.copy") and call.args:
        return _copy(interp, call.args[0], call)
    if path == "functools.partial" and call.args:
        return Partial(call.args[0], call.args[1:], call.kwargs)
    if name in _CLOCKS and package in ("time", "timeit", "datetime"):
        effects.read_clock(interp)
    if path in ("sys.exit", "builtins.exit", "builtins.quit"):
        interp.reachable = False
    return _compute(package, name, call)


def _compute(package: str, name: str, call: CallSite) -> Value:
    """A function that does nothing to a model, though it may use a model's result."""
    first = call.get(0)
    if name in ("float", "int", "bool") and isinstance(first, Known):
        return first if isinstance(first.value, (int, float)) else Object()
    tags = tags_of(call.values)
    if not tags:
        return Object()
    if name in ("len", "type", "isinstance"):
        return results.read_shape(tags)
    if name in _COMPARISONS and len(call.args) >= 2:
        results.note_comparison(call.args[0], call.args[1])
    if name not in PRINTERS:
        results.use(tags, name)
    if package in _NUMERIC_PACKAGES or name in _READ_OUTS:
        results.read_out(tags)
        return Object(results.detach(derive(call.values).tags))
    return derive(call.values)


def _call_torch(interp: Interpreter, path: str, name: str, call: CallSite) -> Value | None:
    """Apply a PyTorch function's effects. Return None if its result is an ordinary value."""
    if path.startswith("torch.nn.") and layers.is_module_name(name):
        return _build_torch_module(interp, name, call)
    is_optimizer = path.startswith("torch.optim.") and not name.islower()
    if is_optimizer and "scheduler" not in path and "swa" not in path:
        return effects.make_optimizer(interp, call)
    if path in _EXPORTERS and not (path == "torch.onnx.export" and _is_old_onnx_exporter(call)):
        return effects.record_export(interp, path, call)
    if path == "torch.load":
        loaded = Object()
        loaded.unpickled = True
        loaded.origin = call.site
        loaded.file = effects.file_name(call.get(0, "f"))
        interp.allocated.append(loaded)
        return loaded
    if path in ("torch.jit.load", "torch.export.load"):
        return effects.opaque_module()
    end = call.get(1, "end")
    if name == "linspace" and isinstance(end, Known):
        return Default(end.value)  # Dropout rates that grow with depth, up to this one.

    mode = call.get(0, "mode")
    if path in ("torch.autograd.backward", "torch.autograd.grad"):
        effects.backward(interp, tags_of(call.values))
    elif path == "torch.save":
        effects.record_save(interp, call)
    elif name in ("no_grad", "inference_mode"):
        interp.no_grad = mode is None or truth(mode) is True
    elif name in ("enable_grad", "set_grad_enabled"):
        interp.no_grad = truth(mode) is False
    return None


def _build_torch_module(interp: Interpreter, name: str, call: CallSite) -> Object:
    is_container = name in ("Sequential", "ModuleList", "ModuleDict")
    children = [obj for obj in objects_in(call.values) if obj.is_module or is_container]
    risk = layers.torch_layer_risk(name, call)
    module = effects.new_module(interp, call.site, risk, children, f"`{name}`")
    module.is_layer = not children
    listed = call.get(0) if name == "ModuleList" else Container(call.args, exact=not call.has_star)
    if (
        is_container
        and isinstance(listed, Container)
        and listed.exact
        and listed.values == children
    ):
        module.sequence = list(children)
    return module


def _is_old_onnx_exporter(call: CallSite) -> bool:
    """Whether `torch.onnx.export` may use the older exporter, which switches to eval mode."""
    if "dynamo" in call.kwargs:
        return truth(call.kwargs["dynamo"]) is not True
    return call.has_star or not _OLD_ONNX_ARGUMENTS.isdisjoint(call.kwargs)


def _copy(interp: Interpreter, original: Value, call: CallSite) -> Value:
    """A copy of a model has no children, only the risk of the original's riskiest."""
    if isinstance(original, Container):
        return original
    if not isinstance(original, Object) or not original.may_be_model:
        return derive([original])
    risk, risky_module = interp.table.riskiest(original, skip_eval=False)
    copy = effects.new_module(interp, call.site, risk, [], risky_module.layer)
    copy.layer_site = risky_module.layer_site
    copy.is_copy = True
    copy.cls = original.cls
    copy.loaded_at = original.weights_from
    copy.argument_of = original.argument_of
    copy.learns = original.root.learns
    if not interp.module_being_built:
        interp.table = interp.table.assign(copy, interp.table.switches(original))
    return copy
