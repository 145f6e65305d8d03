"""Prepare a folded model for code that was written for the unfolded one: state dicts, and a library's own methods."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import nn

from bnfold.torch import former
from bnfold.torch.model.private import buffers_of, parameters_of, unsaved_buffers_of
from bnfold.torch.model.tensors import join, paths_around
from bnfold.torch.trace.scratch import own_methods, required_parameters

FUSING = re.compile("fuse|reparam|deploy")
"""In the names of methods that fuse a module's layers."""
_ADVICE: dict[str, tuple[int, ...]] = {former.ADVICE_KEY: (1,)}
_STATISTICS = frozenset({"running_mean", "running_var"})


class Unfolded:
    """Notes what a model holds before it is folded. `prepare` then makes up for what is gone."""

    def __init__(self, model: nn.Module, identities: Mapping[str, Mapping[str, Any]]) -> None:
        self._model, self._modules = model, dict(model.named_modules())
        self._shapes = _saved_shapes(model)
        self._norms = {path: self._former(path, entry) for path, entry in identities.items()}

    def _former(self, path: str, entry: Mapping[str, Any]) -> former.FormerNorm:
        module, names = (
            self._modules[path],
            ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"),
        )
        around = (self._modules[outer] for outer in paths_around(path)[:-1])
        return former.FormerNorm(
            type(module),
            len(getattr(module, "running_var", ())),
            [name for name in names if parameters_of(module).get(name) is not None],
            [name for name in names if buffers_of(module).get(name) is not None],
            float(entry["variance"]),
            None if entry["layer"] is None else self._modules[entry["layer"]],
            bool(entry["carries_bias"]),
            frozenset(name for outer in around for name in _naming_statistics(outer)),
        )

    def prepare(self, outgrows_class: bool) -> None:
        shown = self._show_identities()
        marks = self._marks(shown, outgrows_class)
        if marks or shown:
            self._hook_state(marks)
        if marks and not self._norms:
            new = _saved_shapes(self._model).keys() - self._shapes.keys()
            layers = sorted(name.removesuffix(".bias") for name in new if name.endswith(".bias"))
            _before_loading(self._model, partial(former.require_biases, layers))
        self._wrap_methods(marks)

    def _show_identities(self) -> set[str]:
        """Returns the keys that they add to the state dict."""
        shown = set()
        for path, norm in self._norms.items():
            former.remember(self._modules[path], norm)
            if norm.layer is not None:
                _after_saving(self._modules[path], former.write_identity)
                shown |= {join(path, name) for name in norm.parameters + norm.buffers}
            if norm.carries_bias:
                _after_saving(norm.layer, partial(former.hide_bias, norm))
        return shown

    def _hook_state(self, marks: Mapping[str, former.Marks]) -> None:
        for path, own in marks.items():
            _after_saving(self._modules[path], partial(former.write_marks, own))
        if marks or any(norm.carries_bias for norm in self._norms.values()):
            _after_saving(self._model, partial(former.write_marks, _ADVICE))
        # Any part may be loaded alone. It looks at all inside it first, so that a refused load has changed nothing.
        inside = {
            outer: {} if outer else dict(_ADVICE)
            for path in (*marks, *self._norms)
            for outer in paths_around(path)
        }
        for path, own in marks.items():
            for outer in paths_around(path):
                inside[outer] |= {
                    join(path[len(outer) :].lstrip("."), name): shape for name, shape in own.items()
                }
        for path, expected in inside.items():
            _before_loading(self._modules[path], partial(former.read_state, expected))

    def _wrap_methods(self, marked: Iterable[str]) -> None:
        unfit = {outer for path in marked for outer in paths_around(path)}
        around = {outer for path in self._norms for outer in paths_around(path)[:-1]}
        for path in unfit | around:
            module = self._modules[path]
            if hasattr(type(module), "save_pretrained"):
                fitted = getattr(
                    vars(module).get("save_pretrained"), "fits_class", True
                )  # after an earlier fold
                vars(module)["save_pretrained"] = former.SavePretrained(
                    module, fitted and path not in unfit
                )
            for name in _fusing_methods(module) if path in around else ():
                vars(module).setdefault(name, former.WithNorms(module, name))

    def _marks(self, shown: set[str], outgrows_class: bool) -> dict[str, former.Marks]:
        """For each module that lost tensors: a wrong shape for the first of them, and the right one for a variance."""
        now, present = _saved_shapes(self._model), set(self._model.modules())
        lost = [name for name in self._shapes if name not in now and name not in shown]
        if outgrows_class and not lost:
            lost = sorted(
                (name for name in self._shapes if name in now), key=lambda name: len(now[name])
            )[:1]
        marks: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for name in lost:
            owner = next(
                path for path in paths_around(name)[-2::-1] if self._modules.get(path) in present
            )
            own, shape = name.removeprefix(f"{owner}." if owner else ""), self._shapes[name]
            if not marks[owner]:
                marks[owner][own] = (1,) * (len(shape) + 1)
            elif name.endswith("running_var") and len(marks[owner]) == 1:
                marks[owner][own] = shape
        return dict(marks)


def _after_saving(module: Any, hook: Callable[..., None]) -> None:
    module.register_state_dict_post_hook(hook)


def _before_loading(module: Any, hook: Callable[..., None]) -> None:
    module.register_load_state_dict_pre_hook(hook)


def _saved_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Of the tensors in the state dict. A scalar is left out, since it loads from a vector too."""
    return {
        join(path, name): tuple(tensor.shape)
        for path, module in model.named_modules()
        for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items())
        if tensor is not None and tensor.dim() and name not in unsaved_buffers_of(module)
    }


def _names_in(module: nn.Module, method: str) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(getattr(type(module), method)), "__code__", None)
    return getattr(code, "co_names", ())


def _names_from_forward(module: nn.Module) -> set[str]:
    """The attributes and globals that forward mentions, itself or through the module's other methods."""
    found, pending, methods = set[str](), ["forward"], set(own_methods(module))
    for method in pending:
        new = set(_names_in(module, method)) - found
        found |= new
        pending += new & methods
    return found


def _naming_statistics(module: nn.Module) -> list[str]:
    """Forward and the methods that it may run, as far as they name a norm's statistics."""
    methods = {"forward"} | _names_from_forward(module).intersection(own_methods(module))
    return [name for name in methods if not _STATISTICS.isdisjoint(_names_in(module, name))]


def _fusing_methods(module: nn.Module) -> list[str]:
    def fuses(name: str) -> bool:
        is_named_so = FUSING.search(name) and not name.startswith(("forward", "is_"))
        return bool(
            is_named_so and not required_parameters(module, name)
        ) or "running_var" in _names_in(module, name)

    methods = sorted(set(own_methods(module)) - _names_from_forward(module))
    found = list(filter(fuses, methods))
    for name in found:  # a caller may read a bias before it calls, so it must see the same model
        found += [
            caller
            for caller in methods
            if caller not in found and name in _names_in(module, caller)
        ]
    return found
