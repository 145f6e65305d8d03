"""The public functions. None of them changes a model that it is given."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from bnfold.errors import needs_extra
from bnfold.options import FoldOptions, GivenCalls, Leftover, RunOptions
from bnfold.pipeline import FoldResult as FoldResult
from bnfold.pipeline import adapter_for, fold_model, inspect_model
from bnfold.report.types import Finding, Inspection, Timing, Verification

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

    import onnx
    import typing_extensions

    from bnfold.watching.sessions import Watch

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
    """Fold every BatchNorm that can go exactly, merge linear layers, and verify and time that.

    Args:
        model: The path of an ONNX file, an `onnx.ModelProto`, a `torch.nn.Module` in eval mode, or
            a `torch.export.ExportedProgram`. It is not changed.
        args, kwargs: For a module, the arguments of an example call, as in `(images,)`.
        calls: Further examples, for layers that the first does not run. Each is a tuple of
            arguments, a method's name, or a dict such as `{"method": "decode", "args": (z,)}`.
        keep: Glob patterns for the layers to leave alone, also if they are in training mode.
        merge: Whether to merge linear layers, side by side or in series.
        leftover: How to write a BatchNorm that stays: "keep" it, as a depthwise "conv", or as the
            multiplication and addition of "affine".
        norm_affine: Also fold the scale and shift of Layer, Instance, Group and RMS norms.
        force_eval: Turn layers in training mode into their inference form, and do not raise.
        simplify: ONNX only. Run onnxsim first.
        keep_initializer_inputs: ONNX only. Rely on no weight that is also listed as an input.
        opset: ONNX only. Convert to this newer opset first. From 14 on, HardSwish can be written.
        verify: Whether to compare the result with the source. If not, it is not timed either.
        bench: Whether to time the result against the source.
        inputs: ONNX only. Real data to run on: the path of a .npy or .npz file, an array, or arrays
            by input name. Inputs that it leaves out are made up.
        input_shapes: ONNX only. The sizes of made-up inputs, as in `{"x": (1, 3, 224, 224)}`.
        seed: The seed of made-up inputs.
        rtol, atol: The allowed error is `atol` plus `rtol` times the largest value. By default they
            follow the model's number type.
        provider: ONNX only. ONNX Runtime's execution provider, such as "cuda".
        threads: How many threads to time on.

    Returns:
        A `FoldResult`, with the folded `model`, the `report`, and `save(path)`.

    Raises:
        InputError: A file, model or argument is unusable.
        TrainingModeError: A BatchNorm or Dropout is in training mode.
        VerificationError: The result differs from the source.
        CannotVerifyError: The two could not be compared. `verify=False` folds the model anyway.

    Example:
        bnfold.fold("model.onnx").save("folded.onnx")

        result = bnfold.fold(model.eval(), (images,))
        for layer in result.report.kept:
            print(layer.name, layer.reason, layer.hint)
        scores = result.model(images)
    """
    options = FoldOptions(
        keep=_patterns(keep),
        merge=merge,
        leftover=leftover,
        norm_affine=norm_affine,
        force_eval=force_eval,
        simplify=simplify,
        keep_initializer_inputs=keep_initializer_inputs,
        opset=opset,
    )
    running = RunOptions(inputs, _shapes(input_shapes), seed, rtol, atol, provider, threads=threads)
    return fold_model(model, options, running, GivenCalls(args, kwargs, calls), verify, bench)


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
    """Check that two models compute the same.

    ONNX models are compared wherever their graphs differ, and as a whole. PyTorch models are
    compared by their outputs.

    Args:
        first, second: Two models of one framework, in any form that `fold` takes.
        args, kwargs: For modules, the arguments of an example call.
        inputs, input_shapes, seed, rtol, atol, provider: As in `fold`.

    Returns:
        A `Verification`, which is true only if the models agree. Its `message` says why.

    Raises:
        InputError: A file, model or argument is unusable.
        TrainingModeError: A PyTorch model is in training mode.

    Example:
        result = bnfold.verify("model.onnx", "folded.onnx")
        assert result, result.message
    """
    running = RunOptions(inputs, _shapes(input_shapes), seed, rtol, atol, provider)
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
    """Measure how much faster `second` runs than `first`.

    Args:
        first, second: Two models of one framework, in any form that `fold` takes.
        args, kwargs: For modules, the arguments of an example call.
        inputs, input_shapes, seed, provider, threads: As in `fold`.

    Returns:
        A `Timing` for each setting of the runtime. ONNX Runtime has two: optimiser on, then off.

    Raises:
        InputError: A file, model or argument is unusable, or a model cannot be run.
        TrainingModeError: A PyTorch model is in training mode.

    Example:
        for timing in bnfold.bench("model.onnx", "folded.onnx"):
            print(timing.setting, timing.speedup, timing.verdict)
    """
    running = RunOptions(inputs, _shapes(input_shapes), seed, provider=provider, threads=threads)
    given = GivenCalls(args, kwargs)
    return tuple(adapter_for(given, first, second).bench(first, second, running, given))


def load(path: str | os.PathLike[str], model: Any) -> Any:
    """Rebuild a folded PyTorch model that `FoldResult.save` wrote.

    Args:
        path: The .safetensors file.
        model: An unfolded instance of the model's class. Its weights do not matter, and it may be
            on the "meta" device. It is not changed.

    Returns:
        A folded copy of `model`, in eval mode, with the file's weights.

    Raises:
        InputError: The file is damaged, or is for another architecture.

    Example:
        model = bnfold.load("folded.safetensors", MyNet())
    """
    with needs_extra("torch", "bnfold.load"):
        from bnfold.torch.eager import saving
    return saving.load(Path(path), model)


def watch() -> "Watch":
    """Watch a block of code, and report each line where a PyTorch model runs in the wrong mode.

    Each finding is written to standard error as soon as it is certain. The block computes what it
    would compute unwatched, on every thread.

    Returns:
        A context manager, with `findings`, each a `ModeFinding`, and a `summary` of what it saw.

    Raises:
        InputError: torch is not installed, or the settings in pyproject.toml are not valid.

    Example:
        with bnfold.watch() as watched:
            accuracy = evaluate(model, loader)
        assert not watched.findings
    """
    with needs_extra("torch", "bnfold.watch"):
        from bnfold.watching import sessions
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
        from bnfold.mode_checks.check_mode import check_mode
    return check_mode(model, args, kwargs)


def require_eval() -> "_GeneratorContextManager[None]":
    """Guard a block or a function, in this thread, against layers that run in training mode.

    Returns:
        A context manager, which is also a decorator.

    Raises:
        TrainingModeError: inside the block, when such a layer runs and before a statistic moves.

    Example:
        with bnfold.require_eval():
            scores = model(images)
    """
    with needs_extra("torch", "bnfold.require_eval"):
        from bnfold.mode_checks.require_eval import require_eval
    return require_eval()


def inspect(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    keep: str | Sequence[str] = (),
    inputs: Any = None,
) -> Inspection:
    """List the norms of a model, tell what `fold` would do with each, and check their statistics.

    Args:
        model: A model in any form that `fold` takes. It may be in training mode.
        args, kwargs: For a module, the arguments of an example call. With neither these nor
            `inputs`, the module is not run, and functional or hand-written norms are not seen.
        keep: Glob patterns for layers that are as they should be. They get no finding and no fold.
        inputs: Real data to compare the statistics with. For ONNX it is as in `fold`. For PyTorch
            it is a path or what `recalibrate` takes, and its first batch can serve as the example.

    Returns:
        An `Inspection`, with `layers`, `findings`, `warnings` and `notes`.

    Raises:
        InputError: A file, model or argument is unusable.

    Example:
        for finding in bnfold.inspect(model, inputs=images).warnings:
            print(finding.layer, finding.message, finding.remedy)
    """
    options = FoldOptions(keep=_patterns(keep))
    return inspect_model(model, options, RunOptions(inputs), GivenCalls(args, kwargs)).inspection()


def recalibrate(model: Any, batches: Iterable[Any]) -> Any:
    """Measure a PyTorch model's running statistics again, on a copy.

    The copy runs once over the data in eval mode, so Dropout is off. Each norm works with the
    statistics of all the data so far, and ends with the mean and unbiased variance over all of it.
    That covers torch's BatchNorm classes, their subclasses, and InstanceNorm with running
    statistics. Frozen BatchNorm classes and layers that did not run keep their numbers.
    `num_batches_tracked` becomes 0, or the number of batches where `momentum=None` reads it.

    Args:
        model: A `torch.nn.Module`.
        batches: Any iterable, such as a `DataLoader`, or one tensor that holds all the data. A dict
            is passed as keywords. Of a tuple or list such as `(images, labels)`, only the first
            item is used. Each batch is moved to the model's device. Any size will do, but shuffle
            them: deeper layers see the early ones through statistics that are still settling.

    Returns:
        The copy, in eval mode.

    Raises:
        InputError: No BatchNorm with running statistics ran, or the model fails on the data.

    Example:
        repaired = bnfold.recalibrate(model, train_loader)
    """
    with needs_extra("torch", "bnfold.recalibrate"):
        from bnfold.torch.inspect import recalibration
    return recalibration.recalibrate(model, batches)


def _patterns(keep: str | Sequence[str]) -> tuple[str, ...]:
    return (keep,) if isinstance(keep, str) else tuple(keep)


def _shapes(input_shapes: Shapes | None) -> Shapes:
    return {} if input_shapes is None else input_shapes
