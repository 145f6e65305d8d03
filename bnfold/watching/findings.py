"""Turn the facts of a run into findings: one for each code and line of the user's own code."""

import ast
import builtins
import os

from bnfold.lint.config import Configs
from bnfold.lint.findings import LintError
from bnfold.lint.source import Site
from bnfold.lint.suppression import is_suppressed
from bnfold.watching.facts import Entry, Exported, InTrainMode, Run, Switch, TrainedInEvalMode
from bnfold.watching.reporting import ModeFinding, Snapshot
from bnfold.watching.rules import Verdict, judge
from bnfold.watching.stacks import Frame


def take_snapshot(run: Run, configs: Configs) -> Snapshot:
    """The findings that the run would have if it stopped now."""
    snapshot = Snapshot(run.calls, run.optimizer_steps, sorted(run.unwatched))
    counted = set()
    for entry in run.entries:
        verdict = Verdict.CERTAIN if entry.is_certain else judge(entry, run)
        if verdict is Verdict.FINE or _is_suppressed(entry):
            continue
        entry.is_certain = verdict is Verdict.CERTAIN
        try:
            frame = _reported_frame(entry, configs)
        except LintError as error:
            snapshot.errors[error.path] = error.message
            continue
        if frame is None:
            continue
        frames = entry.stack.frames
        if entry.stack.exporter or (frames[0].in_model and frames[0] != frame):
            # An exporter, or `model.forward(x)`, makes many entries though the line ran only once.
            callers = entry.code, frames[frames.index(frame) :]
            if callers in counted:
                continue
            counted.add(callers)
        finding = _finding(entry, frame, run)
        if entry.is_certain:
            snapshot.certain.append(finding)
        else:
            snapshot.likely.append(finding)
    return snapshot


def _count(entry: Entry) -> int:
    if isinstance(entry, InTrainMode) and entry.with_gradient < entry.calls:
        return entry.calls - entry.with_gradient
    return entry.calls


def _site(frame: Frame) -> Site | None:
    """The frame's call, or else the first expression on its line, as for `for x in outputs:`."""
    source = frame.file.source
    if source is None:
        return None
    expressions = (node for node in ast.walk(source.tree) if isinstance(node, ast.expr))
    node = frame.call or next((node for node in expressions if node.lineno == frame.line), None)
    return Site(source, node) if node else None


def _is_suppressed(entry: Entry) -> bool:
    sites = filter(None, map(_site, entry.stack.own))
    return any(is_suppressed(site, entry.code) for site in sites)


def _reported_frame(entry: Entry, configs: Configs) -> Frame | None:
    """The innermost line that uses the model, in the user's code if any of that is running."""
    stack = entry.stack.frames
    frames = entry.stack.own or [frame for frame in stack if not frame.module.startswith("torch.")]
    frames = [
        frame
        for frame in frames
        if not frame.is_method("forward")
        and not configs.excludes(os.path.abspath(frame.file.path), False)
    ]
    frames = [frame for frame in frames if frame.file.text] or frames  # `%%time` keeps no source
    # In `model.encode(x)` the use is the caller's, unless a library stands between the two.
    is_in_method = entry.model.is_one_layer and len(frames) > 1 and frames[0].in_model
    if is_in_method and stack[stack.index(frames[0]) + 1] == frames[1]:
        return frames[1]
    return frames[0] if frames else None


def _finding(entry: Entry, frame: Frame, run: Run) -> ModeFinding:
    site = _site(frame)
    return ModeFinding(
        path=frame.file.path,
        cell=frame.file.cell,
        line=site.node.lineno if site else frame.line,
        column=site.column if site else 1,
        code=entry.code,
        message=_message(entry, frame, run),
        count=_count(entry),
    )


def _message(entry: Entry, frame: Frame, run: Run) -> str:
    inner = entry.stack.frames[: entry.stack.frames.index(frame)]
    inner = tuple(other for other in inner if not other.function.endswith(".__call__"))
    variable = None if inner else _called_variable(frame)
    subject = "the model" if entry.model.is_one_layer else entry.model.name
    prefix = ""
    if variable and not isinstance(entry, Exported):
        subject = f"`{variable}`"
        prefix = f"{variable}."

    library = None if entry.stack.exporter else _library_frame(inner)
    where = f" inside {_describe(library, frame)}" if library else ""
    where += _origin_of_mode(entry.switch, frame)

    if isinstance(entry, InTrainMode):
        why = "no gradient followed"
        if entry.with_gradient == entry.calls:
            why = "nothing updates its weights"
        advice = f"call `{prefix}eval()` before this"
        if library and frame in run.backward_frames:
            advice = "this call also trains, so switch to eval mode there and back afterwards"
        return f"{subject} ran in train mode{where} and {why}: {entry.layer}; {advice}"
    if isinstance(entry, TrainedInEvalMode):
        advice = f"call `{prefix}train()` before this"
        if library and entry.switch and frame in entry.switch.stack.frames:
            advice = "call `train()` after that evaluation"
        return f"{subject} was trained in eval mode{where}: {entry.layer}; {advice}"
    if isinstance(entry, Exported):
        fact = f"`{entry.stack.exporter}` fixed the model in train mode{where}"
        return f"{fact}: {entry.layer}; call `eval()` before this"
    fact = f"checkpointing runs part of {subject} again in the backward pass"
    return f"{fact}: {entry.layer}; keep the norm out of the checkpointed part"


def _origin_of_mode(switch: Switch | None, reported: Frame) -> str:
    if switch is None or switch.caller is None:
        return ""
    own = switch.stack.own[0] if switch.stack.own else reported
    if switch.is_own or own == reported or own.call is None:
        return f" (set at {_describe(switch.caller, reported)})"
    function = ast.unparse(own.call.func).rpartition(".")[2]
    return f" (set by `{function}` at {_describe(own, reported)})"


def _called_variable(frame: Frame) -> str | None:
    """The `self.net` of `self.net(x)`."""
    function = frame.call and frame.call.func
    if not isinstance(function, ast.Name | ast.Attribute | ast.Subscript):
        return None
    name = ast.unparse(function)
    return None if hasattr(builtins, name) else name  # as in `list(map(model, batches))`


def _library_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """The library's line that calls the model, if a library other than PyTorch does."""
    for frame in frames:
        if not (frame.is_own or frame.is_method("forward") or frame.module.startswith("torch.")):
            return frame
    return None


def _describe(frame: Frame, reported: Frame) -> str:
    """Where a frame is, for a reader who looks at the reported line."""
    if not frame.is_own:
        function = frame.function.partition(".<locals>")[0]
        return f"{frame.module}.{function}, line {frame.line}"
    if frame.file is reported.file:
        return f"line {frame.line}"
    if frame.file.cell is not None:
        return f"line {frame.line} of cell {frame.file.cell}"
    folder = os.path.dirname(os.path.abspath(reported.file.path))
    return f"line {frame.line} of {os.path.relpath(frame.file.path, folder)}"
