"""What `pipeline` calls for PyTorch models."""

from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from bnfold.adapter import Folded
from bnfold.errors import InputError
from bnfold.options import FoldOptions, GivenCalls, RunOptions
from bnfold.report.types import Timing, Verification
from bnfold.torch.eager import modes
from bnfold.torch.eager.folding import FoldedModule
from bnfold.torch.exported.folding import FoldedExported
from bnfold.torch.exported.running import exported_examples, runnable
from bnfold.torch.exported.unlifted import FoldedUnlifted, exported_again, is_unlifted
from bnfold.torch.model.copies import check_stored, copy_model, unwrap
from bnfold.torch.model.examples import Example, read_examples
from bnfold.torch.survey.norms import inspect as inspect
from bnfold.torch.verify import checks

_ONNX_ONLY = ("simplify", "keep_initializer_inputs", "opset")


def fold(model: Any, options: FoldOptions, given: GivenCalls) -> Folded:
    for name in _ONNX_ONLY:
        if getattr(options, name):
            raise InputError(f"{name} does not apply to PyTorch models. Leave it out")
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(model, ExportedProgram):
            return FoldedExported(model, exported_examples(model, *given), options)
        if isinstance(unwrap(model), torch.jit.ScriptModule):
            raise InputError(
                "a TorchScript module cannot be edited. Fold the Python model, then trace it"
            )
        examples = read_examples(unwrap(model), *given)
        if is_unlifted(model) and (program := exported_again(model, examples[0])) is not None:
            return FoldedUnlifted(program, exported_examples(program, *given), options)
        return FoldedModule(model, examples, options)


def verify(first: Any, second: Any, running: RunOptions, given: GivenCalls) -> Verification:
    """Compares outputs only, since a folded layer keeps its name while its output changes."""
    example = _example(first, second, given)
    pair = checks.Pair(_runnable(first), _runnable(second))
    return checks.compare(lambda: pair, [example], [example.variants(running.seed)], running)


def bench(first: Any, second: Any, running: RunOptions, given: GivenCalls) -> list[Timing]:
    return checks.time_models(
        _runnable(first), _runnable(second), _example(first, second, given), running
    )


def _example(first: Any, second: Any, given: GivenCalls) -> Example:
    for model in first, second:
        if isinstance(model, ExportedProgram):
            return exported_examples(model, *given)[0]
    return read_examples(first, *given)[0]


def _runnable(model: Any) -> nn.Module:
    if isinstance(model, ExportedProgram):
        return runnable(model)
    check_stored(model)
    modes.refuse_training_flags(model)
    return copy_model(unwrap(model))
