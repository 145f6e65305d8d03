"""Find the outputs that two models compute with the same operators, from tensors on which they agree."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT64, Precision, coarsest
from bnfold.options import RunOptions
from bnfold.torch.model.copies import isolated
from bnfold.torch.model.examples import Example
from bnfold.torch.model.operators import by_name, schema_of
from bnfold.torch.model.private import OperatorMode, tree_leaves
from bnfold.torch.model.tensors import is_plain, named_tensors, precision_of, tensors_in, to_numpy
from bnfold.torch.verify.capture import full_float32, output_stem, plain_outputs, thinned
from bnfold.verification.measure import Tolerance

_KEPT_ELEMENTS = 1 << 13
_TO_PYTHON = {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__bool__",
    "__float__",
    "__index__",
    "__int__",
}


@dataclass(eq=False)
class _Step:
    """The operator that last wrote to some memory. For a weight or an input, only `given` is set."""

    operator: str = ""
    reads: list["_Step"] = field(default_factory=list)
    values: Array | None = None
    precision: Precision = FLOAT64
    given: Tensor | None = None
    other_values: Array | None = None
    """The values on another input."""
    ignores_input: bool = False
    """Whether it is a layer with a weight of zeros."""


class _Steps(OperatorMode):  # type: ignore[no-untyped-call]
    def __init__(self, is_fold: bool) -> None:
        super().__init__(self._on_operator)
        self._writers = WeakIdKeyDictionary()
        self._precision, self._is_fold = FLOAT64, is_fold
        self.in_order: list[_Step] = []
        self.python = _Step("Python")
        """Reads every tensor whose values have reached Python so far."""

    def writer(self, tensor: Tensor) -> _Step:
        step: _Step | None = self._writers.get(_place(tensor))  # type: ignore[no-untyped-call]
        return step or _Step(given=tensor)

    def _on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        given = tensors_in((args, kwargs))
        reads, places = (
            [self.writer(tensor) for tensor in given],
            [_place(tensor) for tensor in given],
        )
        operands = [
            _layout(leaf) if isinstance(leaf, Tensor) else leaf
            for leaf in tree_leaves((args, kwargs))
        ]
        name = schema_of(func).name
        if (
            self._is_fold and self.python.reads
        ):  # both run the same code, on numbers that may differ by rounding
            operands = [None if isinstance(operand, float) else operand for operand in operands]
            reads.append(self.python)
            if name == "lift_fresh":  # follows torch.tensor
                self._writers[places[0]] = self.python
        is_layer = name.startswith(("conv", "linear")) or "batch_norm" in name
        weight = by_name(func, args, kwargs).get("weight") if is_layer else None
        is_zero = weight is not None and self.writer(weight).given is not None and not weight.any()
        for position, tensor in enumerate(tensors_in(result)):
            if any(_place(tensor) is place for place in places) and not schema_of(func).written:
                continue  # a view
            self._precision = coarsest(self._precision, precision_of(tensor.dtype) or FLOAT64)
            is_all = is_plain(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()
            values = (
                thinned(tensor, _KEPT_ELEMENTS) if is_all and tensor.is_floating_point() else None
            )
            step = _Step(
                f"{func} {position} {operands}",
                reads,
                values,
                self._precision,
                ignores_input=is_zero,
            )
            self._writers[_place(tensor)] = step
            self.in_order.append(step)
        return result


class _PythonReads(TorchFunctionMode):
    def __init__(self, steps: _Steps) -> None:
        self._steps = steps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _TO_PYTHON:
            self._steps.python = _Step(
                str(_layout(args[0])), [self._steps.python, self._steps.writer(args[0])]
            )
        return func(*args, **(kwargs or {}))


def _place(tensor: Tensor) -> object:
    """Identifies a tensor's memory by its storage object, since an address is used again once it is free."""
    return tensor.untyped_storage() if is_plain(tensor) else tensor


def _layout(tensor: Tensor) -> object:
    return (
        (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
        if is_plain(tensor)
        else tensor.dtype
    )


def outputs_with_same_tails(
    first: nn.Module,
    second: nn.Module,
    example: Example,
    running: RunOptions,
    is_fold: bool,
    needs_change: bool,
) -> list[str]:
    steps, others = _Steps(is_fold), _Steps(is_fold)
    before = _output_steps(first, example, running.seed, steps)
    after = _output_steps(second, example, running.seed, _Steps(is_fold))
    if needs_change:
        with suppress(Exception):  # nobody promised that the model takes this input
            _output_steps(first, example.variants(running.seed)[-1], running.seed, others)
        for step, other in zip(steps.in_order, others.in_order, strict=False):
            step.other_values = other.values if other.operator == step.operator else None
    return [
        name
        for name, step in before.items()
        if name in after and _are_same(step, after[name], running)
    ]


def _output_steps(model: nn.Module, example: Example, seed: int, steps: _Steps) -> dict[str, _Step]:
    given, stem = example.fresh(), output_stem(example)
    with isolated(seed), full_float32(), _PythonReads(steps), steps:
        result = given.run(model)
    outputs = {
        name: _Step(str(_layout(tensor)), [steps.writer(tensor)])
        for name, tensor in named_tensors(result, stem)
    }
    return outputs | dict.fromkeys(plain_outputs(result, stem), steps.python)


def _are_same(first: _Step, second: _Step, running: RunOptions) -> bool:
    """Whether both ran the same operators, back to equal weights or inputs, or to tensors that clearly agree.

    A tensor that hardly follows the input ends a path only where the models part, and not behind a dead layer.
    """
    pending, seen = [(first, second)], set[tuple[_Step, _Step]]()
    while pending:
        steps = mine, theirs = pending.pop()
        if steps in seen:
            continue
        seen.add(steps)
        rtol = mine.precision.rtol if running.rtol is None else running.rtol
        tolerance = Tolerance(mine.precision, rtol, running.atol)
        if mine.values is not None and tolerance.agrees_in_evidence(
            mine.values, theirs.values, mine.other_values
        ):
            continue
        if mine.ignores_input and theirs.ignores_input and mine.values is not None:
            if tolerance.whole(mine.values, theirs.values).problem:
                return False
        elif _is_same_step(mine, theirs):
            pending += (
                pair for pair in zip(mine.reads, theirs.reads, strict=True) if pair[0].given is None
            )
        else:
            is_dead = any(
                step.values is not None and not step.values.any()
                for step in mine.reads + theirs.reads
            )
            if (
                is_dead
                or mine.values is None
                or not tolerance.agrees_in_evidence(mine.values, theirs.values)
            ):
                return False
    return True


def _is_same_step(mine: _Step, theirs: _Step) -> bool:
    """Whether both are the same operator, with equal weights and inputs."""
    if mine.operator != theirs.operator or len(mine.reads) != len(theirs.reads):
        return False
    given = ((a.given, b.given) for a, b in zip(mine.reads, theirs.reads, strict=True))
    return all(
        a is b if a is None or b is None else np.array_equal(to_numpy(a), to_numpy(b))
        for a, b in given
    )
