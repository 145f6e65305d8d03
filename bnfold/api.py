"""The public functions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from bnfold.errors import InputError, needs_extra
from bnfold.options import FoldOptions, GivenCalls, Leftover, RunOptions
from bnfold.pipeline import FoldResult as FoldResult
from bnfold.pipeline import adapter_for, check, files_read, inspect_model
from bnfold.report.types import Finding, Inspection, Timing, Verification

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

    import onnx
    import typing_extensions

    from bnfold.mode_checks.sessions import Watch

    # A path names no type, so the default applies.
    Model = typing_extensions.TypeVar("Model", default=onnx.ModelProto)
else:
    Model = TypeVar("Model")

Shapes = Mapping[str, Sequence[int]]


def fold(
    model: str | os.PathLike[str] | Model,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    calls: Sequence[Any] = (),
    keep: str | Sequence[str] = (),
    merge: bool = True,
    leftover: Leftover = "keep",
    norm_affine: bool = False,
    force_eval: bool = False,
    simplify: bool = False,
    keep_initializer_inputs: bool = False,
    opset: int | None = None,
    verify: bool = True,
    bench: bool = True,
    inputs: Any = None,
    input_shapes: Shapes | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    provider: str | None = None,
    threads: int = 1,
) -> FoldResult[Model]:
    """Fold every BatchNorm that can go exactly. `model` is never changed.

    `model` is an ONNX path or `ModelProto`, an `ExportedProgram`, or a `torch.nn.Module` with its example `args`
    and `kwargs`. docs/api.md describes the options.

    Raises `InputError`, `TrainingModeError`, `VerificationError` or `CannotVerifyError`.
    """
    if leftover not in get_args(Leftover):
        raise InputError(f"leftover is {leftover!r}. Choose one of {get_args(Leftover)}")
    options = FoldOptions(
        keep=(keep,) if isinstance(keep, str) else tuple(keep),
        merge=merge,
        leftover=leftover,
        norm_affine=norm_affine,
        force_eval=force_eval,
        simplify=simplify,
        keep_initializer_inputs=keep_initializer_inputs,
        opset=opset,
    )
    shapes = {} if input_shapes is None else input_shapes
    running = RunOptions(inputs, shapes, seed, rtol, atol, provider, threads=threads)
    given = GivenCalls(args, kwargs, calls)
    folded = adapter_for(given, model).fold(model, options, given)
    return check(folded, options, running, verify, bench, read=files_read(model, inputs))


def verify(
    first: Any,
    second: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    inputs: Any = None,
    input_shapes: Shapes | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    provider: str | None = None,
) -> Verification:
    """Compare two models' outputs, and the inner tensors that have the same name in both. True if they agree."""
    running = RunOptions(
        inputs, {} if input_shapes is None else input_shapes, seed, rtol, atol, provider
    )
    given = GivenCalls(args, kwargs)
    return adapter_for(given, first, second).verify(first, second, running, given)


def bench(
    first: Any,
    second: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    inputs: Any = None,
    input_shapes: Shapes | None = None,
    seed: int = 0,
    provider: str | None = None,
    threads: int = 1,
) -> tuple[Timing, ...]:
    """Time `second` against `first`: one result for each setting of the runtime."""
    shapes = {} if input_shapes is None else input_shapes
    running = RunOptions(inputs, shapes, seed, provider=provider, threads=threads)
    given = GivenCalls(args, kwargs)
    return tuple(adapter_for(given, first, second).bench(first, second, running, given))


def load(path: str | os.PathLike[str], model: Any) -> Any:
    """Rebuild a folded PyTorch model from its `.safetensors` file and an unfolded instance of its class."""
    with needs_extra("torch", "bnfold.load"):
        from bnfold.torch.eager import saving
    return saving.load(Path(path), model)


def watch() -> "Watch":
    """Watch a block of code, and report each line where a PyTorch model runs in the wrong mode.

    Each finding is written to standard error as soon as it is certain. The block computes what it
    would compute unwatched, on every thread.

    Returns:
        A context manager. Its `findings` are `ModeFinding`s, and its `summary` says what was watched.

    Raises:
        InputError: torch is not installed, or the settings in pyproject.toml are not valid.

    Example:
        with bnfold.watch() as watched:
            accuracy = evaluate(model, loader)
        assert not watched.findings
    """
    with needs_extra("torch", "bnfold.watch"):
        from bnfold.mode_checks import sessions
    return sessions.Watch()


def check_mode(
    model: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None
) -> tuple[Finding, ...]:
    """Tell what shows that a PyTorch model is not doing inference, and how large the harm is.

    Args:
        model: a module, a TorchScript module or an `ExportedProgram`. Only copies of it run.
        args, kwargs: the arguments of an example call.

    Returns:
        The causes first, and then their symptoms. It is empty if all is well.

    Raises:
        InputError: the model cannot be copied, or fails on the example.

    Example:
        for finding in bnfold.check_mode(model, (images,)):
            print(finding.layer, finding.message)
    """
    with needs_extra("torch", "bnfold.check_mode"):
        from bnfold.mode_checks import symptoms
    return symptoms.check_mode(model, args, kwargs)


def require_eval() -> "_GeneratorContextManager[None]":
    """Guard a block or a function, in this thread, against layers that run in training mode.

    Returns:
        A context manager, which is also a decorator.

    Raises:
        TrainingModeError: inside the block, when such a layer runs. No statistic has moved by then.

    Example:
        with bnfold.require_eval():
            scores = model(images)
    """
    with needs_extra("torch", "bnfold.require_eval"):
        from bnfold.mode_checks import guard
    return guard.require_eval()


def inspect(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    keep: str | Sequence[str] = (),
    inputs: Any = None,
) -> Inspection:
    """List the normalisation layers, tell what `fold` would do with each, and judge their statistics.

    `inputs` is real data to compare the statistics with. `model` is never changed.
    """
    options = FoldOptions(keep=(keep,) if isinstance(keep, str) else tuple(keep))
    return inspect_model(model, options, RunOptions(inputs), GivenCalls(args, kwargs)).inspection()


def recalibrate(model: Any, batches: Iterable[Any]) -> Any:
    """A copy of a PyTorch model, in eval mode, whose running statistics are measured again over `batches`.

    A batch is a tensor, a tuple or list whose first item is the input, or a dict of keyword arguments.
    """
    with needs_extra("torch", "bnfold.recalibrate"):
        from bnfold.torch.inspect import recalibration
    return recalibration.recalibrate(model, batches)
