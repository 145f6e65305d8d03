"""Copy a model, and run the copy without leaving a trace in the process."""

import copy
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from bnfold.errors import InputError, first_line
from bnfold.torch.model.closures import rebind_functions
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.private import (
    COMPILED_MODULE,
    buffers_of,
    children_of,
    forward_hooks_of,
    is_compiler_loaded,
    load_hooks_of,
    parameters_of,
    pre_hooks_of,
    pruned_name,
)
from bnfold.torch.model.tensors import stored_tensors
from bnfold.torch.model.uncopied import first_uncopyable, shareable


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` copy tensors that autograd computed, such as caches and a legacy weight_norm's weight."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_model(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy. `memo` gives what to use in place of some objects, by their ids."""

    def explain(error: Exception) -> InputError:
        name = first_uncopyable(model)
        what = f"the model's '{name}'" if name else "the model"
        remedy = (
            "Remove it while you fold"
            if name
            else "Remove the attribute that copy.deepcopy fails on"
        )
        return InputError(f"{what} cannot be copied: {first_line(error)}. {remedy}")

    # Hooks are not copied, so that each goes on writing to the user's own recorder.
    given = dict(memo or {})
    for module in model.modules():
        given.update((id(hooks), copy.copy(hooks)) for hooks in forward_hooks_of(module) if hooks)
    memo = dict(given)
    with failing_as(explain):
        with torch.inference_mode(False), _Detaching(), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "This model was folded"
            )  # some models call train() as they are copied
            try:
                result = copy.deepcopy(model, memo)
            except (
                TypeError,
                RuntimeError,
            ):  # few models hold a lock, so only now is it worth a search
                memo = shareable(model) | given
                result = copy.deepcopy(model, memo)
        rebind_functions(result, memo)
    for module in model.modules():
        twin = memo.get(id(module), module)
        if id(module) not in given and getattr(twin, "training", None) != getattr(
            module, "training", None
        ):
            twin.train(
                module.training
            )  # torchvision's feature extractor copies itself into training mode
    return result


def separate(model: nn.Module, paths: Iterable[str]) -> None:
    """Gives each of these places a copy of its module. The copy holds the same tensors, as with tied weights."""
    for path in paths:
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(path)
        same = {id(tensor): tensor for tensor in stored_tensors(module).values()}
        children_of(model.get_submodule(owner))[name] = copy_model(module, same)


def _wrapped(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner: nn.Module = module.module
        return inner
    return dict(module.named_children()).get(COMPILED_MODULE)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel and torch.compile."""
    while (inner := _wrapped(model)) is not None:
        model = inner
    return model


def rewrap(model: nn.Module, inner: nn.Module, in_eval_mode: bool = False) -> nn.Module:
    """`inner`, in copies of the wrappers that `model` has. `in_eval_mode` sets the flags of the wrappers alone."""
    result = copy_model(model, {id(unwrap(model)): inner})
    for wrapper in set(result.modules()) - set(inner.modules()) if in_eval_mode else ():
        wrapper.training = False
    return result


def check_stored(model: nn.Module, allow_meta: bool = False) -> None:
    for name, tensor in stored_tensors(model).items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                f"'{name}' belongs to a lazy module that has not run yet. Call the model once first"
            )
        if tensor.is_meta and not allow_meta:
            is_offloaded = any(hasattr(module, "_hf_hook") for module in model.modules())
            remedy = (
                "Fold before accelerate offloads the model"
                if is_offloaded
                else "Load the weights first"
            )
            raise InputError(f"'{name}' is on the meta device, so it holds no numbers. {remedy}")


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Runs the block in inference mode, without compilers or autocast, and with random generators of its own.

    In inference mode a dispatch mode sees `linear` and `batch_norm` whole, as torch.export does.
    """
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[gpu] for gpu in gpus),
        ):
            generator.manual_seed(seed)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        for device in ["cpu", "cuda"] if gpus else ["cpu"]:
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(torch.inference_mode())
        yield


@contextmanager
def wrapping_forwards(
    modules: Mapping[str, nn.Module], call: Callable[[str, Any, Any, Any], Any]
) -> Iterator[None]:
    """Inside the block, each module runs `call(path, forward, args, kwargs)` for its forward.

    Unlike a hook, this also sees `module.forward(x)`.
    """

    def wrapped(path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(forward)(lambda *args, **kwargs: call(path, forward, args, kwargs))

    patched = {path: vars(module).get("forward") for path, module in modules.items()}
    wrappers = {path: wrapped(path, module.forward) for path, module in modules.items()}
    for path, module in modules.items():
        vars(module)["forward"] = wrappers[path]
    try:
        yield
    finally:
        for path, module in modules.items():
            if vars(module).get("forward") is wrappers[path]:  # the model may have set its own
                del vars(module)["forward"]
                if patched[path] is not None:
                    vars(module)["forward"] = patched[path]


def put(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Give the module a new tensor. The old one is not overwritten, since another module may share it."""
    if name in buffers_of(module):
        buffers_of(module)[name] = tensor
        return
    peers = [parameters_of(module).get(name), *parameters_of(module).values()]
    trains = next((peer.requires_grad for peer in peers if peer is not None), True)
    parameters_of(module)[name] = nn.Parameter(
        tensor, trains and (tensor.is_floating_point() or tensor.is_complex())
    )
    if isinstance(
        module, nn.RNNBase
    ):  # it keeps a second list of its weights, which only an assignment updates
        setattr(module, name, parameters_of(module)[name])


@torch.no_grad()
def bake(module: nn.Module) -> None:
    """Store the weights that a parametrization, weight_norm, spectral_norm or pruning computes on every call."""
    for hook in list(pre_hooks_of(module).values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            stored = f"{pruned_name(hook)}_orig"
            put(
                module, stored, getattr(module, stored).clone()
            )  # removal overwrites it, and it may be tied
            prune.remove(module, pruned_name(hook))  # type: ignore[no-untyped-call]
    if parametrize.is_parametrized(module):
        # Done by hand: remove_parametrizations edits the generated class, which a deep copy shares with its source.
        computed = {
            name: getattr(module, name).clone()
            for name in children_of(module.get_submodule("parametrizations"))
        }
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        load_hooks_of(module).clear()  # weight_norm's hook renames keys that no longer exist
        for name, tensor in computed.items():
            put(module, name, tensor)
