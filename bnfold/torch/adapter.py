"""The entry points for PyTorch models, which `bnfold.pipeline` calls.

Each one tells a module from a `torch.export` program, reads the example calls, and hands over.
`GivenCalls` holds the user's `args`, `kwargs` and `calls`, and an `Example` is one such call.
"""

from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from bnfold.adapter import Folded
from bnfold.errors import InputError
from bnfold.options import FoldOptions, GivenCalls, RunOptions
from bnfold.report.types import Timing, Verification
from bnfold.torch.eager import modes
from bnfold.torch.eager.folding import FoldedModule
from bnfold.torch.exported.folding import FoldedExported
from bnfold.torch.exported.modes import refuse_training
from bnfold.torch.exported.running import as_module, exported_examples
from bnfold.torch.exported.unlifted import FoldedUnlifted, exported_again, is_unlifted
from bnfold.torch.inspect.norms import inspect as inspect
from bnfold.torch.model.copies import check_materialized, unwrap
from bnfold.torch.model.examples import Example, read_examples
from bnfold.torch.verify.latency import time_models
from bnfold.torch.verify.outputs import MakeCopy, copies_of, verify_outputs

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
        # The result of `program.module()` is a graph again, and folds further as a program.
        program = exported_again(model, examples[0]) if is_unlifted(model) else None
        if program is not None:
            return FoldedUnlifted(program, exported_examples(program, *given), options)
        return FoldedModule(model, examples, options)


def verify(first: Any, second: Any, running: RunOptions, given: GivenCalls) -> Verification:
    """Compares outputs only, since a folded layer keeps its name while its output changes."""
    example = _example(first, second, given)
    return verify_outputs(_copies_of(first), _copies_of(second), example, running)


def bench(first: Any, second: Any, running: RunOptions, given: GivenCalls) -> list[Timing]:
    in_float64 = False
    models = _copies_of(first)(in_float64), _copies_of(second)(in_float64)
    return time_models(*models, _example(first, second, given), running)


def _example(first: Any, second: Any, given: GivenCalls) -> Example:
    """The first example. If the user gave none, an exported program has one of its own."""
    for model in first, second:
        if isinstance(model, ExportedProgram):
            return exported_examples(model, *given)[0]
    return read_examples(first, *given)[0]


def _copies_of(model: Any) -> MakeCopy:
    """A function that copies the model, in float64 if it is given True. Refuses training mode."""
    if isinstance(model, ExportedProgram):
        refuse_training(model)
        return partial(as_module, model, None)
    check_materialized(model)
    modes.refuse_training_flags(model)
    return copies_of(unwrap(model))
