"""Keep a folded model right for code that expects the unfolded one. Pickles name this file, so it must not move.

A removed BatchNorm equals an identity BatchNorm, unless the layer before it got a bias. The unfolded class has no
place for that bias, and a library's own `fuse()` may not look for one. Both are shown it as the BatchNorm's mean.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bnfold.errors import InputError

Form = Literal["folded", "unfolded", "both"]
"""Which class a state dict is for."""
Marks = Mapping[str, tuple[int, ...]]
"""Names of the unfolded class, each with the shape of a negative tensor that takes its place in the state dict.

A wrong shape stops even a load that is not strict. A loader that skips those takes the variance, and gives NaN.
"""
_MARK = -1.0
ADVICE_KEY = "folded_weights_need_result_save_and_bnfold_load"
"""A key in the state dict, for the error of a strict load to show."""
_ATTRIBUTE = "_former_norm"
_FORM = ContextVar[Form]("form", default="both")


class FoldedAway(InputError, AttributeError):
    """Code asked for a part that the fold removed."""


@dataclass(eq=False)
class FormerNorm:
    """What it takes to show a removed BatchNorm as the identity."""

    kind: type[nn.Module]
    channels: int
    parameters: list[str]
    buffers: list[str]
    variance: float
    """One, less the epsilon."""
    layer: nn.Module | None
    """A layer that it went into, whose device and dtype it follows. None if no such norm could undo the fold."""
    carries_bias: bool
    """The layer got a bias, and only this norm read its output."""
    named_in: frozenset[str]
    """The methods that name statistics, of those that the forward of a module around it may run."""

    def tensors(self, with_bias: bool) -> dict[str, Tensor]:
        like = (
            torch.empty(0) if self.layer is None else next(self.layer.parameters(), torch.empty(0))
        )
        fills = {"weight": 1.0, "running_var": self.variance}
        found = {
            name: like.new_full([self.channels], fills.get(name, 0))
            for name in self.parameters + self.buffers
        }
        if "num_batches_tracked" in found:
            found["num_batches_tracked"] = like.new_zeros((), dtype=torch.long)
        if (
            with_bias
            and self.carries_bias
            and isinstance(bias := getattr(self.layer, "bias", None), Tensor)
        ):
            found["running_mean"] = -bias.detach()
        return found


def former_norm(module: nn.Module) -> FormerNorm | None:
    return vars(module).get(_ATTRIBUTE)


def remember(module: nn.Module, former: FormerNorm) -> None:
    vars(module)[_ATTRIBUTE] = former


def _identities(model: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module, FormerNorm]]:
    """The removed norms that can be shown as the identity, each with the prefix of its keys."""
    modules = model.named_modules(remove_duplicate=False)
    found = (
        (f"{prefix}{path}." if path else prefix, module, former_norm(module))
        for path, module in modules
    )
    return [
        (start, module, former)
        for start, module, former in found
        if former and former.layer is not None
    ]


def write_identity(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """A state dict hook. With these entries, the unfolded class computes what the folded model does."""
    if (former := former_norm(module)) and _FORM.get() != "folded":
        state.update(
            {prefix + name: tensor for name, tensor in former.tensors(with_bias=True).items()}
        )


def hide_bias(
    former: FormerNorm, _layer: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any
) -> None:
    """A state dict hook, for a layer whose bias an identity carries."""
    if _FORM.get() == "unfolded" and former.carries_bias:
        state.pop(f"{prefix}bias", None)


def write_marks(
    marks: Marks, _module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any
) -> None:
    """A state dict hook, for weights that the unfolded class cannot use."""
    like = next(
        (t for t in state.values() if isinstance(t, Tensor) and t.is_floating_point()),
        torch.empty(0),
    )
    for name, shape in marks.items() if _FORM.get() == "both" else ():
        if prefix + name not in state:
            state[prefix + name] = torch.full(shape, _MARK, dtype=like.dtype, device=like.device)
        elif (own := state[prefix + name]).dim() < len(shape) and not isinstance(own, nn.Parameter):
            state[prefix + name] = own[
                None
            ]  # unless an earlier fold did so, or a tracer asks for the parameters


@contextmanager
def state_for(form: Form) -> Iterator[None]:
    token = _FORM.set(form)
    try:
        yield
    finally:
        _FORM.reset(token)


def read_state(marks: Marks, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before loading. Takes out what the state dict hooks wrote, and refuses weights that are not folded."""
    own = (
        {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        if marks
        else set()
    )
    # An earlier fold may have marked a norm that is an identity by now.
    own |= {
        start + name
        for start, _, former in _identities(model)
        for name in former.parameters + former.buffers
    }
    for name, shape in marks.items():
        if (given := state.get(prefix + name)) is None:
            continue
        if name in own:
            state[prefix + name] = given[0] if given.dim() == len(shape) else given
        elif state.pop(prefix + name).shape != shape or not (given.is_meta or (given < 0).all()):
            raise _not_folded(prefix + name)
    for start, _module, former in _identities(model, prefix):
        wanted = former.tensors(with_bias=False)
        found = {name: state.pop(start + name) for name in wanted if start + name in state}
        found.pop("num_batches_tracked", None)
        if former.carries_bias and (mean := found.pop("running_mean", None)) is not None:
            paths = (
                path
                for path, module in model.named_modules(remove_duplicate=False)
                if module is former.layer
            )
            for path in paths:
                state.setdefault(f"{prefix}{path}.bias", -mean)
        for name, given in found.items():
            if not given.is_meta and not _is_rounding_of(wanted[name].cpu(), given.cpu()):
                raise _not_folded(start + name)


def _is_rounding_of(wanted: Tensor, given: Tensor) -> bool:
    """Weights that are stored as float16 may have been widened again."""
    epsilon = max(torch.finfo(given.dtype).eps, torch.finfo(wanted.dtype).eps)
    return bool((((given - wanted).abs() <= epsilon) | (given == wanted.half())).all())


def require_biases(
    layers: Iterable[str], _model: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A hook before loading, where only these layers' new biases tell folded weights from unfolded ones."""
    for layer in layers:
        if f"{prefix}{layer}.weight" in state and f"{prefix}{layer}.bias" not in state:
            raise _not_folded(f"{prefix}{layer}")


def _not_folded(key: str) -> InputError:
    return InputError(
        f"these weights are not folded, as '{key}' shows, but the model is. "
        "Load them into the unfolded model, and fold that"
    )


@dataclass(eq=False)
class SavePretrained:
    """Stands in for `save_pretrained`, whose files go to the unfolded class."""

    module: nn.Module
    fits_class: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.fits_class:
            raise InputError(
                "bnfold changed this model's structure, so from_pretrained could not rebuild it. "
                "Save it with result.save, and open it with bnfold.load"
            )
        with state_for("unfolded"):
            return type(self.module).save_pretrained(self.module, *args, **kwargs)  # type: ignore[attr-defined]


@dataclass(eq=False)
class WithNorms:
    """Stands in for a method that fuses a module's BatchNorms. They are back, as identities, while it runs."""

    module: nn.Module
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            inside = set(self.module.modules())
            moved = set[int]()
            for norm, former in {
                norm: former for _, norm, former in _identities(self.module)
            }.items():
                if former.layer in inside or not former.carries_bias:
                    moved |= (
                        {id(getattr(former.layer, "bias", None))} if former.carries_bias else set()
                    )
                    stack.enter_context(_revived(self.module, norm, former))
            # A new bias is in its norm's mean now. Given as an argument too, it would be added twice.
            args = tuple(None if id(item) in moved else item for item in args)
            kwargs = {name: None if id(item) in moved else item for name, item in kwargs.items()}
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)


@contextmanager
def _revived(owner: nn.Module, norm: nn.Module, former: FormerNorm) -> Iterator[None]:
    """Makes `norm` a real BatchNorm again. It goes once more, unless the block has changed it or its layer."""
    assert former.layer is not None
    layer, stand_in, tensors = former.layer, type(norm), former.tensors(with_bias=True)
    bias = getattr(layer, "bias", None)
    for name in (_ATTRIBUTE, *tensors):
        vars(norm).pop(name, None)
    norm.__class__ = former.kind
    for name in former.parameters:
        norm.register_parameter(name, nn.Parameter(tensors[name].clone()))
    for name in former.buffers:
        norm.register_buffer(name, tensors[name].clone())
    if former.carries_bias:
        layer.register_parameter("bias", None)
    try:
        yield
    finally:
        now = dict(norm.named_parameters(recurse=False)) | dict(norm.named_buffers(recurse=False))
        is_same = now.keys() == tensors.keys() and all(
            _is_same(now[name], tensors[name]) for name in now
        )
        is_paired = {norm, layer} <= set(owner.modules()) and getattr(layer, "bias", ...) is None
        if is_same and type(norm) is former.kind and (is_paired or not former.carries_bias):
            for name in tensors:
                delattr(norm, name)
            norm.__class__ = stand_in
            remember(norm, former)
            if former.carries_bias:
                layer.register_parameter("bias", bias)
        else:
            former.carries_bias = False


def _is_same(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and torch.equal(
        first, second
    )
