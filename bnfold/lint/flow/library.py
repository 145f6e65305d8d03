"""Calls to code that is not on disk: builtins, PyTorch, and anything else by its name."""

from __future__ import annotations

import ast
import sys

from bnfold.lint.flow import effects
from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.models import layers
from bnfold.lint.flow.models.zoos import from_pretrained, from_zoo, is_pretrained, text_in
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.operations import derive, things_in, truth
from bnfold.lint.flow.options import parsed_options
from bnfold.lint.flow.trace import forwards_in
from bnfold.lint.flow.values import (
    MADE_UP,
    Call,
    Constant,
    External,
    Function,
    Items,
    Partial,
    Risk,
    Thing,
    Usual,
    Value,
    tags_of,
)
from bnfold.lint.vocabulary import (
    BUILDING,
    EVALUATION,
    LOADING,
    MODE_CHANGING,
    MODEL,
    OPTIMIZER,
    PICTURES,
    TRAINING,
    vocabulary,
    words,
)

LIGHTNING_TRAINER = "lightning.Trainer"

_WRAPPERS = vocabulary(
    "DataParallel DistributedDataParallel DDP FSDP FullyShardedDataParallel MMDataParallel DataParallelWithCallback "
    "convert_sync_batchnorm convert_syncbn_model convert_model spectral_norm weight_norm tqdm to_device to_cuda to_gpu"
)
_SAME_MODEL = vocabulary(
    "torch.compile torch.jit.script torch.fx.symbolic_trace torch._dynamo.optimize"
)
_EXPORTERS = vocabulary(
    "torch.jit.trace torch.jit.trace_module torch.export.export torch.onnx.export torch.onnx.dynamo_export"
)
# Arguments that only the exporter which switches to eval mode by itself ever had.
_OLD_ONNX_ARGUMENTS = vocabulary(
    "training example_outputs enable_onnx_checker strip_doc_string use_external_data_format _retain_param_name"
)
_MADE_UP = vocabulary(
    "rand randn randint zeros ones empty full rand_like randn_like normal uniform"
)
_CLOCKS = vocabulary(
    "time perf_counter monotonic process_time default_timer now perf_counter_ns time_ns"
)
_COMPARISONS = vocabulary("allclose isclose assert_close assert_allclose equal dist")
_SILENT = vocabulary("print format info debug pprint repr str make_dot")
_NUMERIC = vocabulary("numpy cv2 sklearn scipy matplotlib pandas PIL skimage")
_HARMLESS = sys.stdlib_module_names | _NUMERIC | {"torch", "torchvision", "wandb", "tqdm"}


def call_external(machine: Machine, path: str, call: Call) -> Value:
    result = _call_by_path(machine, path, call)
    if isinstance(result, Thing) and result.origin is call.site:
        result.foreign = not path.startswith(("local.", "copy."))
    return result


def _call_by_path(machine: Machine, path: str, call: Call) -> Value:
    package, name = path.partition(".")[0], path.rpartition(".")[2]
    if call.positional and (name in _WRAPPERS or path in _SAME_MODEL):
        return call.positional[0]
    if name in _MADE_UP and package in ("torch", "numpy"):
        return Thing(frozenset({MADE_UP}))
    if package in ("keras", "tensorflow"):
        effects.read_out(tags_of(call.values))
        return effects.untraceable_module()
    if package == "torch" and (result := _torch(machine, path, name, call)):
        return result
    if model := from_zoo(machine, path, name, call):
        return model
    if name == "Trainer" and "lightning" in package:
        trainer = Thing()
        trainer.family = LIGHTNING_TRAINER
        return trainer
    if path == "importlib.import_module":
        return External("local.*")
    if name in _CLOCKS and package in ("time", "timeit", "datetime"):
        effects.read_clock(machine)
    elif path in ("copy.deepcopy", "copy.copy") and call.positional:
        return _copy(machine, call.positional[0], call)
    elif path == "functools.partial" and call.positional:
        return Partial(call.positional[0], call.positional[1:], call.named)
    elif path in ("sys.exit", "builtins.exit", "builtins.quit"):
        machine.alive = False
    elif package not in _HARMLESS or name in (
        "Thread",
        "Process",
        "spawn",
        "prepare",
        "update_bn",
        "export",
    ):
        return call_unseen(machine, name, call)
    return _compute(package, name, call)


def _compute(package: str, name: str, call: Call) -> Value:
    tags = tags_of(call.values)
    if name in ("float", "int", "bool") and isinstance(number := call.get(0), Constant | Usual):
        return number if isinstance(number.value, int | float) else Thing()
    if name in _COMPARISONS:
        effects.note_comparison(call.positional)
    if name in ("len", "type", "isinstance"):
        return effects.read_shape(tags)
    if tags and name not in _SILENT:
        note_purpose(name, call.values)
        if (
            package in _NUMERIC
            or name in effects.READ_OUTS
            or name in ("int", "float", "save", "save_image")
        ):
            effects.read_out(tags)
            return derive([Thing(effects.without_graph(value.tags)) for value in call.values])
        effects.use(tags)
    return derive(call.values)


def note_purpose(name: str, values: list[Value]) -> None:
    for event in forwards_in(tags_of(values)):
        event.spread_taken |= name in ("std", "var", "std_mean", "var_mean")
        event.drawn |= not words(name).isdisjoint(PICTURES)


def _torch(machine: Machine, path: str, name: str, call: Call) -> Value | None:
    if path.startswith("torch.nn.") and layers.is_layer_name(name):
        is_container = name in ("Sequential", "ModuleList", "ModuleDict")
        parts = [thing for thing in things_in(call.values) if thing.is_module or is_container]
        model = effects.new_module(
            machine, call.site, layers.torch_layer_risk(name, call), parts, f"`{name}`"
        )
        model.is_layer = not parts
        listed = (
            call.get(0) if name == "ModuleList" else Items(call.positional, exact=not call.is_open)
        )
        if is_container and isinstance(listed, Items) and listed.exact and listed.values == parts:
            model.sequence = list(parts)
        return model
    if (
        path.startswith("torch.optim.")
        and not name.islower()
        and "scheduler" not in path
        and "swa" not in path
    ):
        return effects.make_optimizer(machine, call)
    if path in _EXPORTERS and not (name == "export" and "onnx" in path and _switches_itself(call)):
        return effects.record_export(machine, path, call)
    if path in ("torch.autograd.backward", "torch.autograd.grad"):
        effects.backward(machine, tags_of(call.values))
    elif name == "set_grad_enabled":
        machine.grad_off = truth(call.get(0, "mode")) is False
    elif name in ("no_grad", "inference_mode", "enable_grad"):
        mode = call.get(0, "mode")
        machine.grad_off = name != "enable_grad" and (mode is None or truth(mode) is True)
    elif path == "torch.load":
        model = Thing()
        model.unpickled, model.origin, model.file = (
            True,
            call.site,
            effects.file_name(call.get(0, "f")),
        )
        machine.born.append(model)
        return model
    elif path in ("torch.jit.load", "torch.export.load"):
        return effects.untraceable_module()
    elif path == "torch.save":
        effects.record_save(machine, call)
    elif name == "linspace" and isinstance(end := call.get(1, "end"), Constant | Usual):
        return Usual(end.value)  # Rates that grow with depth, up to this one.
    return None


def _switches_itself(call: Call) -> bool:
    dynamo = call.named.get("dynamo")
    if dynamo is not None:
        return truth(dynamo) is not True
    return call.is_open or not _OLD_ONNX_ARGUMENTS.isdisjoint(call.named)


def _copy(machine: Machine, original: Value, call: Call) -> Value:
    if not isinstance(original, Thing) or not effects.may_be_model(original):
        return original if isinstance(original, Items) else derive([original])
    hazard = machine.modes.risk(original, skip_eval_parts=False)
    twin = effects.new_module(machine, call.site, hazard.risk, [], hazard.part.layer)
    twin.layer_at, twin.foreign = hazard.part.layer_at, hazard.part.is_foreign
    twin.cls, twin.loaded, twin.argument_of = (
        original.cls,
        original.weights_from,
        original.argument_of,
    )
    twin.is_copy, twin.learns = True, original.root.learns
    if not machine.module_being_built:
        machine.modes = machine.modes.assign(twin, machine.modes.of(original))
    return twin


def call_unseen(machine: Machine, name: str, call: Call) -> Value:
    """Guess what a call does when only the callee's name is known."""
    if name in _WRAPPERS and call.positional:
        return call.positional[0]
    found, tags = words(name), tags_of(call.values)
    if name in ("backward", "manual_backward") or (found & {"scaler", "backward"} and tags):
        effects.backward(machine, tags)
    elif (
        found & OPTIMIZER
        and found.isdisjoint({"load", "save", "parse"})
        and (tags or effects.models_in(call.values))
    ):
        return effects.make_optimizer(machine, call)
    if name in _SILENT:
        return Thing()
    if name == "add_graph":
        for thing in things_in(call.values):
            thing.displayed = True
    if name == "parse_args":
        return parsed_options(machine)
    if tags:
        note_purpose(name, call.values)
        effects.hand_over(tags)
    if name in (
        "prepare",
        "initialize",
        "setup",
        "prepare_model",
        "unwrap_model",
    ) and effects.models_in(call.values):
        return call.positional[0] if len(call.positional) == 1 else Items(call.positional)
    models = effects.models_in(call.values)
    if (
        "loss" in found
        and name.islower()
        and not found & BUILDING
        and (subject := _first_model(models, call))
    ):
        return effects.run_forward(
            machine, models[0], Call(call.site, call.positional[1:], call.named), subject
        )
    _guess_effect(machine, found, models, call)
    if models and found & LOADING:
        return models[0]
    return derive(call.values) if tags else _guess_result(machine, name, models, call)


def _first_model(models: list[Thing], call: Call) -> ast.expr | None:
    """The model in `loss(model, batch)`, which that function will run."""
    node = call.site.node
    is_first = (
        bool(models)
        and models[0].is_module
        and call.get(0) is models[0]
        and len(call.positional) > 1
    )
    return node.args[0] if is_first and isinstance(node, ast.Call) and node.args else None


def _guess_effect(machine: Machine, found: frozenset[str], models: list[Thing], call: Call) -> None:
    if (
        "train" in found
        and found & {"epoch", "step", "batch"}
        and not found & {"eval", "val", "test"}
    ):
        for model in models[:1]:
            model.root.learns = True
            effects.switch_mode(machine, model, Mode.TRAIN, call.site)
    elif found & MODE_CHANGING or any(isinstance(value, Function) for value in call.values):
        if found & EVALUATION and not found & TRAINING:
            # A caller that has just called `eval()` does not expect the helper to see to the mode.
            models = [model for model in models if machine.modes.kinds(model) != {Mode.EVAL}]
        effects.lose_track(
            machine,
            models
            + [thing for thing in things_in(call.values) if thing.cls and not thing.is_module],
        )
    elif found & LOADING:
        for model in models:
            effects.load_weights(machine, model, call.site)


def _guess_result(machine: Machine, name: str, models: list[Thing], call: Call) -> Thing:
    if name == "from_pretrained":
        return from_pretrained(machine, "", models, call)
    if name == "load_from_checkpoint" or (is_pretrained(call) and _builds_plain_model(name)):
        model = effects.new_module(machine, call.site, Risk.UNKNOWN, models)
        effects.load_weights(machine, model, call.site)
        return model
    if machine.module_being_built and (risk := layers.unseen_layer_risk(name, call)):
        return effects.new_module(machine, call.site, risk, models, f"`{name}`")
    result = Thing()
    result.origin = call.site
    # `YOLO("best.pt")` and its like load a file and choose a mode by themselves.
    looks_built = (
        name[:1].isupper()
        or name == "*"
        or bool(words(name) & BUILDING)
        or (not models and bool(words(name) & MODEL))
    )
    result.constructed = looks_built and not words(name) & LOADING and not text_in(call.get(0))
    machine.born.append(result)
    if looks_built:
        for model in models:
            effects.adopt(machine, result, model)
    else:
        result.parts = (
            models  # `eval()` on the result would reach them, but `save(model)` makes no new owner.
        )
    result.loaded = None
    if len(models) == 1 and machine.discarded is not call.site.node:
        machine.modes = machine.modes.assign(result, machine.modes.of(models[0]))
    return result


def _builds_plain_model(name: str) -> bool:
    """Whether `pretrained=` gives a model in train mode. Loaders, metrics and detector wrappers call `eval()`."""
    return not words(name) & (
        LOADING | {"lpips", "loss", "metric", "transforms", "detector", "yolo", "attempt"}
    )
