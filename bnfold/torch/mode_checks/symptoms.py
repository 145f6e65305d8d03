"""`check_mode`: run copies of a model, and tell what shows that it is not doing inference."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from bnfold.core.arrays import Array
from bnfold.core.precision import FLOAT32, coarsest
from bnfold.errors import BnfoldError, InputError
from bnfold.report.types import Finding
from bnfold.torch.exported.modes import training_findings
from bnfold.torch.exported.running import as_module, exported_examples
from bnfold.torch.files.checkpoint import listed
from bnfold.torch.model.closures import ApartFrom
from bnfold.torch.model.copies import check_stored, copy_model, isolated, unwrap
from bnfold.torch.model.examples import Example, is_batched, other_values, read_examples
from bnfold.torch.model.operators import by_name, schema_of, uses_batch_statistics
from bnfold.torch.model.private import OperatorMode, parameters_of
from bnfold.torch.model.tensors import (
    is_plain,
    named_tensors,
    precision_of,
    stored_tensors,
    to_numpy,
)
from bnfold.torch.model.training import CALL_EVAL, flag_findings, operator_effect, operator_finding
from bnfold.verification.compare import Comparison, Probe

Outputs = dict[str, Tensor]
_USE_STORED = f"{CALL_EVAL}. A BatchNorm with track_running_stats=False does this in eval mode too"


def check_mode(model: Any, args: Any, kwargs: Any) -> tuple[Finding, ...]:
    """What shows that the model is not doing inference: the causes first, then their symptoms."""
    if isinstance(model, ExportedProgram):
        example, causes = exported_examples(model, args, kwargs, ())[0], training_findings(model)
        check = _Check(as_module(model), example)
        return (*causes, *check.symptoms())
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model is a {type(model).__name__}. Give a torch.nn.Module; for ONNX, use bnfold inspect"
        )
    model = unwrap(model)
    check_stored(model)
    check = _Check(model, read_examples(model, args, kwargs)[0])
    symptoms = list(check.symptoms())
    flagged = {finding.layer: finding for finding in flag_findings(model)}
    return (
        *flagged.values(),
        *(f for f in check.seen.causes.values() if f.layer not in flagged),
        *symptoms,
    )


@dataclass
class _Seen:
    causes: dict[str, Finding] = field(default_factory=dict)
    batch_norms: dict[str, None] = field(default_factory=dict)
    """The BatchNorms that used the statistics of their input."""
    lone_samples: dict[str, str] = field(default_factory=dict)
    """For those of them that got a batch of one, the evidence."""


class _Watcher(OperatorMode):  # type: ignore[no-untyped-call]
    """Sees every operator, inside TorchScript too, and knows the module that called it."""

    def __init__(self, model: nn.Module, seen: _Seen) -> None:
        super().__init__(self._on_operator)
        self.seen, self.running = seen, [("", model)]
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(
                    lambda module, _, path=path: self.running.append((path, module))
                )
                module.register_forward_hook(self._leave)

    def _leave(self, *_: Any) -> None:
        self.running.pop()

    def _on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        (path, module), name, named = (
            self.running[-1],
            schema_of(func).name,
            by_name(func, args, kwargs),
        )
        if effect := operator_effect(func, name, named):
            self.seen.causes.setdefault(path, operator_finding(path, module, name, effect))
        if (
            "batch_norm" in name
            and uses_batch_statistics(name, named)
            and not _is_weight(named["input"], module)
        ):
            self.seen.batch_norms[path or type(module).__name__] = None
            if len(named["input"]) == 1:
                output = result if isinstance(result, Tensor) else result[0]
                mean = output.double().transpose(0, 1).flatten(1).mean(1)
                gap = float((mean if named["bias"] is None else mean - named["bias"]).abs().max())
                evidence = f"each channel's mean comes out as β whatever the input was (here to within {gap:.0e})"
                self.seen.lone_samples.setdefault(path or type(module).__name__, evidence)
        return result


def _is_weight(tensor: Tensor, module: nn.Module) -> bool:
    """Whether batch_norm was given the layer's own weight as a batch of one, as in weight standardisation."""
    sizes = (
        own.numel() for own in parameters_of(module).values() if own is not None and own.dim() > 1
    )
    return len(tensor) == 1 and tensor.numel() in sizes


class _Check:
    def __init__(self, model: nn.Module, example: Example) -> None:
        self.model, self.example, self.seen = model, example, _Seen()

    def symptoms(self) -> Iterator[Finding]:
        scratch = copy_model(self.model)
        watcher = _Watcher(scratch, self.seen)
        try:
            with isolated():
                given = self.example.fresh()
                with ApartFrom(self.model), watcher:
                    first = _outputs(scratch, given)
                moved = self._moved_tensors(scratch)
                second = _outputs(scratch, self.example.fresh())
        except BnfoldError:
            raise
        except Exception as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise self.example.failure(error) from error
            path, module = watcher.running[-1]
            self.seen.batch_norms[path or type(module).__name__] = None
            evidence = "it would return β whatever the input was, so PyTorch raises a ValueError"
            self.seen.lone_samples[path or type(module).__name__] = evidence
        else:
            yield from moved
            if difference := _difference(first, second):
                message = f"two calls on the same input disagree: {difference}"
                remedy = f"{CALL_EVAL}. If it still differs, look for functional dropout, sampling or state"
                yield self._finding(
                    "calls-differ", message, remedy, next(iter(self.seen.causes), "")
                )
        yield from self._batch_dependence()
        if self.seen.lone_samples:
            layers = list(self.seen.lone_samples)
            message = f"a batch of one is normalised with its own statistics in {listed(layers)}"
            yield self._finding(
                "batch-of-one",
                f"{message}: {self.seen.lone_samples[layers[0]]}",
                _USE_STORED,
                layers[0],
            )

    def _finding(
        self,
        code: str,
        message: str,
        remedy: str,
        layer: str,
        severity: Literal["warning", "note"] = "warning",
    ) -> Finding:
        layer = layer or type(self.model).__name__
        return Finding(code=code, severity=severity, layer=layer, message=message, remedy=remedy)

    def _moved_tensors(self, scratch: nn.Module) -> list[Finding]:
        before, gaps = stored_tensors(self.model), dict[str, float]()
        for name, tensor in stored_tensors(scratch).items():
            old = before.get(name)
            if old is not None and is_plain(old) and old.shape == tensor.shape and old.numel():
                gap = float(
                    np.nan_to_num(
                        np.abs(to_numpy(tensor).astype(float) - to_numpy(old)), nan=0
                    ).max()
                )
                gaps |= {name: gap} if gap else {}
        if not gaps:
            return []
        worst = max(gaps, key=lambda name: (before[name].is_floating_point(), gaps[name]))
        message = f"one call without gradients changed {listed(list(gaps))}; '{worst}' moved by up to {gaps[worst]:.2g}"
        remedy = f"{CALL_EVAL}: no_grad and inference_mode do not stop this. Reload the weights if it has run this way"
        return [self._finding("statistics-move", message, remedy, worst.rpartition(".")[0])]

    def _batch_dependence(self) -> Iterator[Finding]:
        example = self.example.with_extra_sample() if self.example.batch_size == 1 else self.example
        size, runs = example.batch_size, []
        if not size:
            return
        for given in example.fresh(), _with_other_neighbours(example):
            scratch = copy_model(self.model)
            try:
                with isolated():
                    outputs = _outputs(scratch, given)
            except Exception:  # nobody promised that the model takes this input
                return
            runs.append(
                {name: tensor[:1] for name, tensor in outputs.items() if is_batched(tensor, size)}
            )
        if difference := _difference(*runs):
            message = f"the first sample's result depends on the others in its batch: when they change, {difference}"
            if self.seen.batch_norms:
                yield self._finding(
                    "batch-dependence", message, _USE_STORED, next(iter(self.seen.batch_norms))
                )
            else:
                is_time = any(
                    getattr(module, "batch_first", None) is False for module in self.model.modules()
                )
                remedy = "Look for a mean, softmax or reshape over axis 0. Ignore this if that axis is not the batch"
                yield self._finding(
                    "batch-dependence", message, remedy, "", "note" if is_time else "warning"
                )


def _outputs(model: nn.Module, example: Example) -> Outputs:
    result = model(*example.args, **example.kwargs)
    return {name: tensor.clone() for name, tensor in named_tensors(result, "output")}


def _with_other_neighbours(example: Example) -> Example:
    """Keeps the first sample and changes the others. Integers may be indices, so they are at most reordered."""
    size, generator = example.batch_size, torch.Generator().manual_seed(0)
    has_floats = any(
        tensor.is_floating_point() and is_batched(tensor, size) for tensor in example.tensors
    )

    def change(tensor: Tensor) -> Tensor:
        result = tensor.clone()
        if is_batched(tensor, size) and tensor.is_floating_point():
            result[1:] = other_values(tensor[1:], generator) / 2
        elif is_batched(tensor, size) and not has_floats:
            result[1:] = tensor[:1].roll(1, -1)
        return result

    return example.mapped(change)


def _difference(first: Outputs, second: Outputs) -> str | None:
    """Describes how two runs differ. None if rounding explains it."""
    precision = coarsest(
        FLOAT32, *filter(None, (precision_of(tensor.dtype) for tensor in first.values()))
    )
    comparison = Comparison(
        [Probe(name, precision, is_output=True) for name in first if name in second]
    )
    arrays: list[dict[str, Array]] = [
        {name: to_numpy(t) for name, t in run.items()} for run in (first, second)
    ]
    comparison.add(*arrays)
    result = comparison.result()
    if result.verdict != "failed" or result.worst is None:
        return None
    name, error = result.worst.name, result.worst.error
    if error is None or not first[name].is_floating_point():
        return f"'{name}' differs"
    return f"'{name}' moves by {error:.2g} times its largest value"
