"""Copy a model, run the copy without side effects, and replace its tensors.

bnfold never runs or edits the user's own model. `copy_model` is `copy.deepcopy`, extended to what
real models hold: computed tensors, locks, hooks and closures.
"""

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


class _DetachWhenCopied(TorchFunctionMode):
    """Lets `deepcopy` copy a tensor that autograd computed, such as weight_norm's weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_model(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """Make a deep copy, or raise an `InputError` that names the attribute in the way.

    Args:
        model: The model, which does not change.
        memo: What the copy holds in place of some objects, by their ids, as for `copy.deepcopy`.
    """
    given = dict(memo or {})
    for module in model.modules():
        # The hooks themselves are shared, so that each still writes to the user's own recorder.
        given.update((id(hooks), copy.copy(hooks)) for hooks in forward_hooks_of(module) if hooks)

    memo = dict(given)
    with failing_as(lambda error: _cannot_copy(model, error)):
        with torch.inference_mode(False), _DetachWhenCopied(), warnings.catch_warnings():
            # Some models call train() as they are copied, of which a folded one warns.
            warnings.filterwarnings("ignore", "This model was folded")
            try:
                result = copy.deepcopy(model, memo)
            except (TypeError, RuntimeError):
                # Searching for locks and the like is slow, and few models hold one.
                memo = shareable(model) | given
                result = copy.deepcopy(model, memo)
        rebind_functions(result, memo)

    # torchvision's feature extractor copies itself into training mode.
    for module in model.modules():
        copied = memo.get(id(module), module)
        is_training = getattr(module, "training", None)
        if id(module) not in given and getattr(copied, "training", None) != is_training:
            copied.train(is_training)
    return result


def _cannot_copy(model: nn.Module, error: Exception) -> InputError:
    problem = f"cannot be copied: {first_line(error)}"
    name = first_uncopyable(model)
    if name:
        return InputError(f"the model's '{name}' {problem}. Remove it while you fold")
    return InputError(f"the model {problem}. Remove the attribute that copy.deepcopy fails on")


def separate(model: nn.Module, paths: Iterable[str]) -> None:
    """Replace the module at each path with a copy of it that shares its tensors."""
    for path in paths:
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(path)
        shared = {id(tensor): tensor for tensor in stored_tensors(module).values()}
        children_of(model.get_submodule(owner))[name] = copy_model(module, shared)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get(COMPILED_MODULE)
    return model if compiled is None else unwrap(compiled)


def rewrap(model: nn.Module, inner: nn.Module, in_eval_mode: bool = False) -> nn.Module:
    """Put `inner` in copies of the wrappers around `model`. `in_eval_mode` is for those alone."""
    result = copy_model(model, {id(unwrap(model)): inner})
    if in_eval_mode:
        for wrapper in set(result.modules()) - set(inner.modules()):
            wrapper.training = False
    return result


def check_stored(model: nn.Module, allow_meta: bool = False) -> None:
    """Raise `InputError` if a parameter or buffer holds no numbers yet."""
    for name, tensor in stored_tensors(model).items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                f"'{name}' belongs to a lazy module that has not run yet. Call the model once first"
            )
        if tensor.is_meta and not allow_meta:
            advice = "Load the weights first"
            if any(hasattr(module, "_hf_hook") for module in model.modules()):
                advice = "Fold before accelerate offloads the model"
            raise InputError(f"'{name}' is on the meta device, so it holds no numbers. {advice}")


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Run the block in inference mode, with no compiler or autocast, and with seeded randomness.

    The random generators get their state back afterwards. Inference mode is needed because only
    there does a dispatch mode see `linear` and `batch_norm` whole, as torch.export does.
    """
    gpus: list[int] = []
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        gpus = list(range(torch.cuda.device_count()))
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

        if is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if gpus:
            stack.enter_context(torch.autocast("cuda", enabled=False))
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

    originals = {path: vars(module).get("forward") for path, module in modules.items()}
    wrappers = {path: wrapped(path, module.forward) for path, module in modules.items()}
    for path, module in modules.items():
        vars(module)["forward"] = wrappers[path]
    try:
        yield
    finally:
        for path, module in modules.items():
            if vars(module).get("forward") is wrappers[path]:  # the model may have set its own
                del vars(module)["forward"]
                if originals[path] is not None:
                    vars(module)["forward"] = originals[path]


def put(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a parameter or buffer. The old tensor is not overwritten, since it may be tied."""
    if name in buffers_of(module):
        buffers_of(module)[name] = tensor
        return
    parameters = parameters_of(module)
    # It is frozen if the old one was. A new bias follows the layer's weight.
    peers = [parameters.get(name), *parameters.values()]
    trains = next((peer.requires_grad for peer in peers if peer is not None), True)
    can_train = tensor.is_floating_point() or tensor.is_complex()
    parameters[name] = nn.Parameter(tensor, trains and can_train)
    if isinstance(module, nn.RNNBase):
        setattr(module, name, parameters[name])  # this updates its second list of the weights


@torch.no_grad()
def bake(module: nn.Module) -> None:
    """Store the weights that a parametrization, weight_norm, spectral_norm or pruning computes."""
    for hook in list(pre_hooks_of(module).values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            # prune.remove overwrites the unpruned tensor, which may be tied.
            unpruned = f"{pruned_name(hook)}_orig"
            put(module, unpruned, getattr(module, unpruned).clone())
            prune.remove(module, pruned_name(hook))  # type: ignore[no-untyped-call]
    if parametrize.is_parametrized(module):
        # remove_parametrizations would edit the generated class, which the original model shares.
        names = children_of(module.get_submodule("parametrizations"))
        computed = {name: getattr(module, name).clone() for name in names}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        load_hooks_of(module).clear()  # weight_norm's hook renames keys that no longer exist
        for name, tensor in computed.items():
            put(module, name, tensor)
