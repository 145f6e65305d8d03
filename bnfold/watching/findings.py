"""Turn the watcher's candidates into findings: choose the line to report, and word the message.

`bnfold watch` observes a running program. A `Candidate` holds the calls of a model from one call
stack that may be in the wrong mode, and its class says which mistake that is. Its `change` is the
`train()` or `eval()` that set the mode. Its verdict is FINE, CERTAIN (told at once), or LIKELY
(told at the end, unless the rest of the run excuses it).

A stack's `Frame`s come innermost first, and the finding goes to the first that is the user's own
code. The linter's settings (`Configs`) and `# bnfold: ignore` comments apply. For example:

    train.py:17:27: BNF001 `model` ran in train mode (set at line 11) and no gradient followed:
    Dropout '1' zeroes a random 20% of its input; call `model.eval()` before this
"""

import ast
import builtins
import os
from collections.abc import Iterable

from bnfold.lint.config import Configs
from bnfold.lint.findings import LintError
from bnfold.lint.source import Site
from bnfold.lint.suppression import is_suppressed
from bnfold.watching.candidates import Candidate, Exported, InTrainMode, TrainedInEvalMode, Verdict
from bnfold.watching.modes import ModeChange
from bnfold.watching.reporting import ModeFinding, Snapshot
from bnfold.watching.stacks import Frame


def add_findings(snapshot: Snapshot, candidates: Iterable[Candidate], configs: Configs) -> None:
    """Add the findings that the program would have if it stopped now."""
    counted = set()
    for candidate in candidates:
        # A certain finding has been told already, so it is never judged again.
        verdict = Verdict.CERTAIN if candidate.is_certain else candidate.verdict()
        if verdict is Verdict.FINE or _is_suppressed(candidate):
            continue
        candidate.is_certain = verdict is Verdict.CERTAIN
        try:
            frame = _reported_frame(candidate, configs)
        except LintError as error:  # the settings for that file are not valid
            snapshot.errors[error.path] = error.message
            continue
        if frame is None:
            continue
        frames = candidate.stack.frames
        is_inside_model = frames[0].is_in_module_class and frames[0] != frame
        if candidate.stack.exporter or is_inside_model:
            # An exporter, or `model.forward(x)`, makes many candidates though the line ran once.
            callers = candidate.code, frames[frames.index(frame) :]
            if callers in counted:
                continue
            counted.add(callers)
        findings = snapshot.certain if candidate.is_certain else snapshot.likely
        findings.append(_finding(candidate, frame))


def _site(frame: Frame) -> Site | None:
    """The frame's call, or else the first expression on its line, as for `for x in outputs:`."""
    source = frame.file.source
    if source is None:
        return None
    expressions = (node for node in ast.walk(source.tree) if isinstance(node, ast.expr))
    node = frame.call or next((node for node in expressions if node.lineno == frame.line), None)
    return Site(source, node) if node else None


def _is_suppressed(candidate: Candidate) -> bool:
    sites = filter(None, map(_site, candidate.stack.user_frames))
    return any(is_suppressed(site, candidate.code) for site in sites)


def _reported_frame(candidate: Candidate, configs: Configs) -> Frame | None:
    """The innermost line that uses the model, in the user's code if any of that is running."""
    stack = candidate.stack.frames
    frames = [
        frame
        for frame in candidate.stack.user_frames or stack
        if not frame.is_forward_or_torch
        and not configs.excludes(os.path.abspath(frame.file.path), is_folder=False)
    ]
    frames = [frame for frame in frames if frame.file.text] or frames  # `%%time` keeps no source
    # Under `model.encode(x)` each layer is called alone, from a line inside `encode`. Report the
    # line that called `encode`, unless a library stands between the two.
    is_in_method = candidate.model.is_one_layer and len(frames) > 1 and frames[0].is_in_module_class
    if is_in_method and stack[stack.index(frames[0]) + 1] == frames[1]:
        return frames[1]
    return frames[0] if frames else None


def _finding(candidate: Candidate, frame: Frame) -> ModeFinding:
    site = _site(frame)
    return ModeFinding(
        path=frame.file.path,
        cell=frame.file.cell,
        line=site.node.lineno if site else frame.line,
        column=site.column if site else 1,
        code=candidate.code,
        message=_message(candidate, frame),
        count=candidate.count,
    )


def _message(candidate: Candidate, frame: Frame) -> str:
    # The message names the model by its variable only if the reported line calls it directly.
    # `inner` holds the frames that lie between the two.
    inner = candidate.stack.frames[: candidate.stack.frames.index(frame)]
    inner = tuple(other for other in inner if not other.function.endswith(".__call__"))
    variable = None if inner else _called_variable(frame)
    subject = "the model" if candidate.model.is_one_layer else candidate.model.name
    prefix = ""
    if variable and not isinstance(candidate, Exported):
        subject = f"`{variable}`"
        prefix = f"{variable}."

    # The line that calls the model, if a library other than PyTorch does, as inside a `fit()`.
    libraries = [
        other for other in inner if not other.is_user_code and not other.is_forward_or_torch
    ]
    library = libraries[0] if libraries and not candidate.stack.exporter else None
    where = f" inside {_describe(library, frame)}" if library else ""
    where += _origin_of_mode(candidate.change, frame)

    if isinstance(candidate, InTrainMode):
        why = "no gradient followed"
        if candidate.calls_with_gradient == candidate.calls:  # as for a saliency map
            why = "nothing updates its weights"
        advice = f"call `{prefix}eval()` before this"
        if library and frame in candidate.progress.backward_frames:  # the line ran a backward pass
            advice = "this call also trains, so switch to eval mode there and back afterwards"
        return f"{subject} ran in train mode{where} and {why}: {candidate.description}; {advice}"
    if isinstance(candidate, TrainedInEvalMode):
        advice = f"call `{prefix}train()` before this"
        # The reported line may itself have led to the `eval()`, as when `fit()` validates.
        if library and candidate.change and frame in candidate.change.stack.frames:
            advice = "call `train()` after that evaluation"
        return f"{subject} was trained in eval mode{where}: {candidate.description}; {advice}"
    if isinstance(candidate, Exported):
        fact = f"`{candidate.stack.exporter}` fixed the model in train mode{where}"
        return f"{fact}: {candidate.description}; call `eval()` before this"
    # The only class that is left is `Recomputed`.
    fact = f"checkpointing runs part of {subject} again in the backward pass"
    return f"{fact}: {candidate.description}; keep the norm out of the checkpointed part"


def _origin_of_mode(change: ModeChange | None, reported: Frame) -> str:
    """Where the `train()` or `eval()` was, or the user's call that made a library do it."""
    if change is None or change.caller is None:
        return ""
    user_line = change.stack.user_frames[0] if change.stack.user_frames else reported
    if change.is_by_user or user_line == reported or user_line.call is None:
        return f" (set at {_describe(change.caller, reported)})"
    function = ast.unparse(user_line.call.func).rpartition(".")[2]
    return f" (set by `{function}` at {_describe(user_line, reported)})"


def _called_variable(frame: Frame) -> str | None:
    """The `self.net` of `self.net(x)`."""
    function = frame.call and frame.call.func
    if not isinstance(function, ast.Name | ast.Attribute | ast.Subscript):
        return None
    name = ast.unparse(function)
    return None if hasattr(builtins, name) else name  # as in `list(map(model, batches))`


def _describe(frame: Frame, reported: Frame) -> str:
    """Where a frame is, for a reader who looks at the reported line."""
    if not frame.is_user_code:
        function = frame.function.partition(".<locals>")[0]
        return f"{frame.module}.{function}, line {frame.line}"
    if frame.file is reported.file:
        return f"line {frame.line}"
    if frame.file.cell is not None:
        return f"line {frame.line} of cell {frame.file.cell}"
    folder = os.path.dirname(os.path.abspath(reported.file.path))
    return f"line {frame.line} of {os.path.relpath(frame.file.path, folder)}"
