"""`check_mode`: run copies of a model, and report each sign that it behaves as in training.

Two calls on one copy show moving statistics and randomness. Two more, with other samples in the
batch, show whether the samples affect each other. A last one, in eval mode, measures the harm.

The result is `Finding`s. A *cause* is a layer that runs as in training, by its flag or by the
operators that it calls, and a *symptom* is what those runs show. An `Example` is the arguments of
a call. `isolated` runs a block in inference mode, each time with the same random seed.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from bnfold.errors import BnfoldError, InputError
from bnfold.report.types import Finding, some
from bnfold.torch.exported.modes import training_findings
from bnfold.torch.exported.running import as_module, exported_examples
from bnfold.torch.model.closures import ForbidTensorsOf
from bnfold.torch.model.copies import check_materialized, copy_model, eval_copy, unwrap
from bnfold.torch.model.examples import Example, is_batched, other_values, read_examples
from bnfold.torch.model.operators import by_name, schema_of, uses_batch_statistics
from bnfold.torch.model.private import OperatorMode
from bnfold.torch.model.running import isolated
from bnfold.torch.model.tensors import is_plain, named_tensors, stored_tensors, to_numpy
from bnfold.torch.model.training import CALL_EVAL, flag_findings, operator_effect, operator_finding

Outputs = dict[str, Tensor]
# A difference below this share of a tensor's largest value is rounding.
_ROUNDING = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_DEFAULT_ROUNDING = 1e-4
_USE_STORED = f"{CALL_EVAL}. A BatchNorm with track_running_stats=False does this in eval mode too"


def check_mode(model: Any, args: Any, kwargs: Any) -> tuple[Finding, ...]:
    """Return the causes first, and then their symptoms."""
    if isinstance(model, ExportedProgram):
        example = exported_examples(model, args, kwargs, ())[0]
        return (*training_findings(model), *_Check(as_module(model), example).symptoms())
    if not isinstance(model, nn.Module):
        advice = "Give a torch.nn.Module; for ONNX, use bnfold inspect"
        raise InputError(f"model is a {type(model).__name__}. {advice}")
    model = unwrap(model)
    check_materialized(model)
    check = _Check(model, read_examples(model, args, kwargs)[0])
    symptoms = [*check.symptoms(), *check.distance_from_eval_mode()]
    # One cause for each layer: its `training` flag, or else an operator that the runs saw.
    causes = {finding.layer: finding for finding in flag_findings(model)}
    for finding in check.causes:
        causes.setdefault(finding.layer, finding)
    return (*causes.values(), *symptoms)


def _finding(code: str, layer: str, message: str, remedy: str) -> Finding:
    return Finding(code=code, layer=layer, message=message, remedy=remedy)


class _Check:
    def __init__(self, model: nn.Module, example: Example) -> None:
        self._model = model
        self._example = example
        self._name = type(model).__name__
        # A copy can still reach the user's tensors through a closure, and must not change them.
        self._guard = ForbidTensorsOf(model)
        # What the first call shows:
        self._running: list[tuple[str, nn.Module]] = []  # the modules in progress, with their paths
        self._outputs: Outputs = {}
        self._batch_sizes: list[tuple[str, int]] = []  # of each norm that used batch statistics
        self.causes: list[Finding] = []  # the operators that ran as in training

    def symptoms(self) -> Iterator[Finding]:
        try:
            yield from self._call_twice()
        except BnfoldError:
            raise
        except Exception as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise self._example.failure(error) from error
            # PyTorch refuses a batch of one that has no other axis to average over.
            self._batch_sizes.append((self._running[-1][0] or self._name, 1))
        yield from self._batch_dependence()
        lone = [layer for layer, size in self._batch_sizes if size == 1]
        if lone:
            message = (
                f"a batch of one is normalised with its own statistics in {_quoted(lone)}: "
                "each channel's mean is β, whatever the input was"
            )
            yield _finding("batch-of-one", lone[0], message, _USE_STORED)

    def _call_twice(self) -> Iterator[Finding]:
        copy = copy_model(self._model)
        self._track_running_module(copy)
        given = self._example.cloned()
        with isolated():  # seeded once, so the second call draws other random numbers
            with OperatorMode(self._on_operator):
                self._outputs = _run(copy, given)
            moved = list(self._moved_statistics(copy))
            difference = _difference(self._outputs, _run(copy, self._example.cloned()))
        yield from moved
        if difference:
            layer = self.causes[0].layer if self.causes else self._name
            message = f"two calls on the same input disagree: {difference}"
            remedy = f"{CALL_EVAL}. If they still do, look for functional dropout or sampling"
            yield _finding("calls-differ", layer, message, remedy)

    def _track_running_module(self, model: nn.Module) -> None:
        def leave(*_: Any) -> None:
            self._running.pop()

        self._running = [("", model)]
        for pair in model.named_modules():
            module = pair[1]
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda *_, pair=pair: self._running.append(pair))
                module.register_forward_hook(leave)

    def _on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Note what each aten operator of the first call does, also inside TorchScript."""
        arguments = by_name(func, args, kwargs)
        self._guard.check(arguments.values())
        path, module = self._running[-1]
        name = schema_of(func).name
        effect = operator_effect(func, name, arguments)
        if effect:
            self.causes.append(operator_finding(path, module, name, effect))
        if "batch_norm" in name and uses_batch_statistics(name, arguments):
            batch = arguments["input"]
            # Weight standardisation gives batch_norm the layer's own weight, as a batch of one.
            weights = [w.numel() for w in module.parameters(recurse=False) if w.dim() > 1]
            if len(batch) > 1 or batch.numel() not in weights:
                self._batch_sizes.append((path or self._name, len(batch)))
        return func(*args, **kwargs)

    def _moved_statistics(self, copy: nn.Module) -> Iterator[Finding]:
        before = stored_tensors(self._model)
        moves = {}
        for name, new in stored_tensors(copy).items():
            old = before.get(name)
            if old is not None and is_plain(old) and old.shape == new.shape:
                moves[name] = _largest(to_numpy(new).astype(float) - to_numpy(old))
        moved = [name for name, move in moves.items() if move]
        if moved:
            # Prefer a running statistic to an integer counter, which always moves by 1.
            worst = max(moved, key=lambda name: (before[name].is_floating_point(), moves[name]))
            layer = worst.rpartition(".")[0] or self._name
            message = f"one call without gradients changed {_quoted(moved)}"
            message += f"; '{worst}' moved by up to {moves[worst]:.2g}"
            remedy = f"{CALL_EVAL}: no_grad does not stop this. Reload the weights if it has run"
            yield _finding("statistics-move", layer, message, remedy)

    def _batch_dependence(self) -> Iterator[Finding]:
        example = self._example
        if example.batch_size == 1:
            example = example.with_extra_sample()
        size = example.batch_size
        if not size:
            return
        # Run the first sample twice, with the same seed but among different samples.
        firsts = []
        for given in example.cloned(), _with_other_neighbours(example):
            outputs = _try_to_run(copy_model(self._model), given)
            firsts.append({name: x[:1] for name, x in outputs.items() if is_batched(x, size)})
        difference = _difference(*firsts)
        message = f"the first sample's result changes with the others in its batch: {difference}"
        if difference and self._batch_sizes:
            yield _finding("batch-dependence", self._batch_sizes[0][0], message, _USE_STORED)
        elif difference:
            remedy = "Look for a mean, softmax or reshape over axis 0, if that axis is the batch"
            finding = _finding("batch-dependence", self._name, message, remedy)
            # With batch_first=False, axis 0 may be time, along which results do depend on others.
            settings = [getattr(module, "batch_first", None) for module in self._model.modules()]
            if False in settings:
                finding = replace(finding, severity="note")
            yield finding

    def distance_from_eval_mode(self) -> Iterator[Finding]:
        if not any(getattr(module, "training", False) for module in self._model.modules()):
            return
        expected: Outputs = {}
        with suppress(NotImplementedError):  # the module of an exported program has no `eval()`
            expected = _try_to_run(eval_copy(self._model), self._example.cloned())
        difference = _difference(expected, self._outputs)
        if not difference:
            return
        message = f"the result is not that of eval mode: {difference}"
        right = next(iter(expected.values()))
        wrong = next(iter(self._outputs.values()))
        # A dense matrix is taken for class scores, with one row for each sample.
        if is_plain(right) and right.dim() == 2 and right.shape == wrong.shape and right.numel():
            changed = np.sum(to_numpy(right).argmax(1) != to_numpy(wrong).argmax(1))
            message += f", and the top score changes place in {changed} of {len(right)} rows"
        yield _finding("differs-from-eval", self._name, message, CALL_EVAL)


def _run(model: nn.Module, example: Example) -> Outputs:
    result = model(*example.args, **example.kwargs)
    return {name: tensor.clone() for name, tensor in named_tensors(result, "output")}


def _try_to_run(model: nn.Module, example: Example) -> Outputs:
    """Give no outputs if the model fails: nobody promised that it takes this input or mode."""
    with suppress(Exception), isolated():
        return _run(model, example)
    return {}


def _with_other_neighbours(example: Example) -> Example:
    """Keep the first sample and change the others.

    Floats are shuffled, and halved so that the batch's statistics change. Integers may be indices,
    so no new ones are made up: if there are no floats, the first sample is repeated, rotated.
    """
    size = example.batch_size
    generator = torch.Generator().manual_seed(0)
    has_floats = any(x.is_floating_point() and is_batched(x, size) for x in example.tensors)

    def change(tensor: Tensor) -> Tensor:
        result = tensor.clone()
        if is_batched(tensor, size) and tensor.is_floating_point():
            result[1:] = other_values(tensor[1:], generator) / 2
        elif is_batched(tensor, size) and not has_floats:
            result[1:] = tensor[:1].roll(1, -1)
        return result

    return example.mapped(change)


def _difference(first: Outputs, second: Outputs) -> str | None:
    """Describe the first output that differs by more than rounding, if there is one."""
    # By position, because train mode may add outputs, as Inception's does.
    for (name, tensor), other in zip(first.items(), second.values(), strict=False):
        values = to_numpy(tensor).astype(float)
        others = to_numpy(other).astype(float)
        if values.shape != others.shape:
            return f"'{name}' has another shape"
        gap = _largest(values - others)
        size = _largest(values) or _largest(others)
        if gap and not tensor.is_floating_point():
            return f"'{name}' differs"
        if gap > _ROUNDING.get(tensor.dtype, _DEFAULT_ROUNDING) * size:
            return f"'{name}' moves by {gap / size:.2g} times its largest value"
    return None


def _largest(values: Any) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _quoted(names: list[str]) -> str:
    return some([f"'{name}'" for name in dict.fromkeys(names)], 3)
