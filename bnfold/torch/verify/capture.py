"""Run a model once and keep what verification compares: inner tensors, outputs, and the decisions between them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT64, coarsest
from bnfold.torch.model.copies import isolated
from bnfold.torch.model.examples import Example
from bnfold.torch.model.private import OperatorMode, tree_leaves
from bnfold.torch.model.tensors import (
    is_plain,
    memory_of,
    named_tensors,
    precision_of,
    tensors_in,
    to_numpy,
)
from bnfold.verification.compare import Probe

_MAX_INNER_ELEMENTS = 1 << 17


@dataclass
class Decision:
    """An operator that turned floats into indices or masks, such as topk. Rounding can tip it."""

    name: str
    position: int
    """How many probes came before it."""
    inputs: Array
    outputs: list[Array]
    probe: Probe
    is_read: bool = True
    """False for an index that came with its values, as from `max`, and that nothing has used."""


@dataclass
class Capture:
    suffix: str = ""
    probes: list[Probe] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    types: dict[str, torch.dtype] = field(default_factory=dict)
    """Of the output tensors, in their order."""
    precision = FLOAT64
    """The coarsest type that the model has computed in so far."""
    is_paused = False

    def keep(self, name: str, array: Array, **details: Any) -> None:
        self.probes.append(
            Probe(
                name + self.suffix, self.precision, repeats=name if self.suffix else None, **details
            )
        )
        self.arrays[name + self.suffix] = array

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        yield
        self.is_paused = before


def thinned(tensor: Tensor, most: int = _MAX_INNER_ELEMENTS) -> Array:
    """A copy, or a sample of a large tensor. The step shares no factor with any axis, so no channel is missed."""
    if is_plain(tensor) and tensor.numel() > most:
        step = -(-tensor.numel() // most)
        while math.gcd(step, tensor.numel()) > 1:
            step += 1
        tensor = tensor.flatten()[::step]
    return to_numpy(tensor).copy()


class _Watcher(OperatorMode):  # type: ignore[no-untyped-call]
    def __init__(self, found: Capture) -> None:
        super().__init__(self._on_operator)
        self.found = found
        self._counts = Counter[str]()
        self._unread: dict[
            int, tuple[Tensor, Decision]
        ] = {}  # holding the tensor keeps its address its own

    def mark_read(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._unread else ():
            if entry := self._unread.pop(memory_of(tensor), None):
                entry[1].is_read = True

    def _on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, found = func(*args, **kwargs), self.found
        given = tensors_in(args)
        if not found.is_paused:
            self.mark_read([*given, *tensors_in(kwargs)])
        floats = [tensor for tensor in given if tensor.is_floating_point()]
        if floats and not found.is_paused:
            made = tensors_in(result)
            found.precision = coarsest(
                found.precision, *filter(None, (precision_of(t.dtype) for t in made))
            )
            rounds = func.__name__.startswith(
                ("round", "floor", "ceil", "trunc", "sign", "fake_quantize")
            )
            if whole := [
                t for t in made if rounds or not (t.is_floating_point() or t.is_complex())
            ]:
                kind = func.__name__.partition(".")[0]
                self._counts[kind] += 1
                name = f"{kind} #{self._counts[kind]}"
                probe = Probe(f"input of {name}", found.precision, required=False)
                parts = [thinned(tensor) for tensor in floats]
                inputs = (
                    parts[0]
                    if len(parts) == 1
                    else np.concatenate([part.ravel() for part in parts])
                )
                outputs = [to_numpy(tensor).copy() for tensor in whole]
                decision = Decision(
                    name, len(found.probes), inputs, outputs, probe, is_read=len(whole) == len(made)
                )
                found.decisions.append(decision)
                if not decision.is_read:
                    self._unread |= {memory_of(tensor): (tensor, decision) for tensor in whole}
        return result


def capture(
    model: nn.Module,
    example: Example,
    inner: Mapping[str, str],
    suffix: str,
    seed: int,
    visit: Callable[[str, Tensor], object] | None = None,
) -> Capture:
    """Runs the model. `inner` maps each module whose output is kept, and shown to `visit`, to its fold."""
    found, calls = Capture(suffix), Counter[str]()

    def keep_inner(path: str, _module: nn.Module, _args: Any, output: Any) -> None:
        calls[path] += 1
        name = path if calls[path] == 1 else f"{path} (call {calls[path]})"
        with found.paused():
            for key, tensor in named_tensors(output, name):
                found.keep(key, thinned(tensor), fold=inner[path])
                if visit:
                    visit(key, tensor)

    with ExitStack() as stack:
        for path in inner:
            stack.enter_context(
                model.get_submodule(path).register_forward_hook(partial(keep_inner, path))
            )
        stack.enter_context(isolated(seed))
        stack.enter_context(full_float32())
        given = example.fresh()
        watcher = _Watcher(found)
        with watcher:
            result = given.run(model)
        watcher.mark_read(tensors_in(result))
        found.decisions = [decision for decision in found.decisions if decision.is_read]
        stem = output_stem(example)
        for name, tensor in named_tensors(result, stem):
            found.keep(name, to_numpy(tensor), is_output=True)
            found.types[name] = tensor.dtype
        for name, array in plain_outputs(result, stem).items():
            found.keep(name, array, is_output=True)
    return found


def plain_outputs(result: Any, stem: str) -> dict[str, Array]:
    numbers = [leaf for leaf in tree_leaves(result) if isinstance(leaf, int | float | np.ndarray)]
    return {
        f"{stem} (plain value {position})": np.asarray(leaf)
        for position, leaf in enumerate(numbers)
    }


def output_stem(example: Example) -> str:
    return "output" if example.method == "forward" else example.method


@contextmanager
def full_float32() -> Iterator[None]:
    """Turns TF32 off. A GPU otherwise convolves with ten bits of mantissa, too coarse for the comparison."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for backend in backends if torch.cuda.is_initialized() else []:  # type: ignore[no-untyped-call]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield
