"""Find the outputs that two models compute with the same operators, from tensors on which they agree."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT64, Precision, coarsest
from bnfold.options import RunOptions
from bnfold.torch.model.copies import isolated
from bnfold.torch.model.examples import Example
from bnfold.torch.model.operators import schema_of
from bnfold.torch.model.private import OperatorMode, tree_leaves
from bnfold.torch.model.tensors import is_plain, named_tensors, precision_of, tensors_in, to_numpy
from bnfold.torch.verify.capture import full_float32, output_stem, thinned
from bnfold.verification.measure import Tolerance

_KEPT_ELEMENTS = 1 << 13


@dataclass(eq=False)
class _Step:
    """The operator that last wrote to some memory. For a weight or an input, only `given` is set."""

    operator: str = ""
    reads: list["_Step"] = field(default_factory=list)
    values: Array | None = None
    precision: Precision = FLOAT64
    given: Tensor | None = None


class _Steps(OperatorMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__(self._on_operator)
        self._writers = WeakIdKeyDictionary()
        self._precision = FLOAT64

    def writer(self, tensor: Tensor) -> _Step:
        step: _Step | None = self._writers.get(_place(tensor))  # type: ignore[no-untyped-call]
        return step or _Step(given=tensor)

    def _on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        given = tensors_in((args, kwargs))
        reads, places = [self.writer(tensor) for tensor in given], [_place(tensor) for tensor in given]
        operands = [_layout(leaf) if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves((args, kwargs))]
        for position, tensor in enumerate(tensors_in(result)):
            if any(_place(tensor) is place for place in places) and not schema_of(func).written:
                continue  # a view
            self._precision = coarsest(self._precision, precision_of(tensor.dtype) or FLOAT64)
            is_all = is_plain(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()
            values = thinned(tensor, _KEPT_ELEMENTS) if is_all and tensor.is_floating_point() else None
            self._writers[_place(tensor)] = _Step(f"{func} {position} {operands}", reads, values, self._precision)
        return result


def _place(tensor: Tensor) -> object:
    """Identifies a tensor's memory by its storage object, since an address is used again once it is free."""
    return tensor.untyped_storage() if is_plain(tensor) else tensor


def _layout(tensor: Tensor) -> object:
    return (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) if is_plain(tensor) else tensor.dtype


def outputs_with_same_tails(first: nn.Module, second: nn.Module, example: Example, running: RunOptions) -> list[str]:
    before, after = (_output_steps(model, example, running.seed) for model in (first, second))
    return [name for name, step in before.items() if name in after and _are_same(step, after[name], running)]


def _output_steps(model: nn.Module, example: Example, seed: int) -> dict[str, _Step]:
    given, steps = example.fresh(), _Steps()
    with isolated(seed), full_float32(), steps:
        result = given.run(model)
    outputs = named_tensors(result, output_stem(example))
    return {name: _Step(str(_layout(tensor)), [steps.writer(tensor)]) for name, tensor in outputs}


def _are_same(first: _Step, second: _Step, running: RunOptions) -> bool:
    """Whether both ran the same operators, back to equal weights or inputs, or to tensors that clearly agree."""
    pending, seen = [(first, second)], set[tuple[_Step, _Step]]()
    while pending:
        steps = mine, theirs = pending.pop()
        if steps in seen:
            continue
        seen.add(steps)
        if mine.given is not None and theirs.given is not None:
            if not np.array_equal(to_numpy(mine.given), to_numpy(theirs.given)):
                return False
            continue
        rtol = mine.precision.rtol if running.rtol is None else running.rtol
        tolerance = Tolerance(mine.precision, rtol, running.atol)
        if mine.values is None or not tolerance.agrees_in_evidence(mine.values, theirs.values):
            if mine.operator != theirs.operator or len(mine.reads) != len(theirs.reads):
                return False
            pending += zip(mine.reads, theirs.reads, strict=True)
    return True
