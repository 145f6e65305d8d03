"""Turn the records of a run into findings: one for each code and place in the user's own code."""

import ast
import os

from bnfold.lint.config import Configs
from bnfold.lint.findings import Finding, LintError
from bnfold.lint.suppression import is_suppressed
from bnfold.watch.intent import Inference, is_left_in_eval_mode, is_unit_test
from bnfold.watch.record import Exported, Frame, InTrainMode, Record, Seen, TrainedInEvalMode
from bnfold.watch.sources import Sources

_CODES = {InTrainMode: "BNF001", TrainedInEvalMode: "BNF002", Exported: "BNF003"}


class Counted(Finding):
    count = 0


def findings_of(
    records: list[Record],
    succeeded: bool,
    sources: Sources,
    configs: Configs,
    errors: list[LintError],
) -> list[Finding]:
    found: dict[object, Counted] = {}
    counts: dict[object, dict[object, int]] = {}
    for record in records:
        for seen in record.seen:
            try:
                frame = _place(
                    seen,
                    [
                        own
                        for own in sources.own(seen.stack)
                        if not configs.excludes(own.path, False)
                    ],
                )
                is_reported = frame is not None and _is_reported(
                    seen, frame, record, succeeded, sources, configs
                )
            except LintError as error:
                errors += [] if str(error) in map(str, errors) else [error]
                continue
            if frame is None or not is_reported:
                continue
            finding = _finding(seen, frame, sources)
            found.setdefault(finding.key, finding)
            # After `model.forward(x)` each layer has an entry of its own, though the line ran only once.
            is_part = seen.stack[0].in_model and seen.stack[0] != frame
            run = (id(record), seen.stack[seen.stack.index(frame) :]) if is_part else seen
            count = seen.calls - (seen.with_gradient if isinstance(seen, InTrainMode) else 0)
            by_run = counts.setdefault(finding.key, {})
            by_run[run] = max(count, by_run.get(run, 0))
    for key, finding in found.items():
        finding.count = sum(counts[key].values())
        finding.message += " (once)" if finding.count == 1 else f" ({finding.count:,} times)"
    return sorted(found.values(), key=lambda finding: finding.key)


def _is_reported(
    seen: Seen, frame: Frame, record: Record, succeeded: bool, sources: Sources, configs: Configs
) -> bool:
    code = _CODES[type(seen)]
    if code not in configs.codes(frame.path) or (
        is_unit_test(frame, seen.stack) and not seen.model.gradients
    ):
        return False
    if (
        isinstance(seen, InTrainMode)
        and not Inference(seen, frame, record, succeeded, sources).is_mistake()
    ):
        return False
    if isinstance(seen, TrainedInEvalMode) and not is_left_in_eval_mode(seen, sources):
        return False
    return not any(
        is_suppressed(call.site, code)
        for call in map(sources.call, sources.own(seen.stack))
        if call
    )


def _finding(seen: Seen, frame: Frame, sources: Sources) -> Counted:
    call = sources.call(frame)
    line, column = (call.site.node.lineno, call.site.column) if call else (frame.line, 1)
    return Counted(
        _shown(frame.path), None, line, column, _CODES[type(seen)], _message(seen, frame, sources)
    )


def _place(seen: Seen, own: list[Frame]) -> Frame | None:
    """The innermost line that runs the model. The lines inside `forward` are the model, and not its use."""
    outside = [
        frame for frame in own if not (frame.in_model and frame.function.endswith(".forward"))
    ]
    if seen.model.is_one_layer and len(outside) > 1 and outside[0].in_model:
        # As in `model.encode(x)`, unless a framework stands between the method and its caller.
        is_direct = seen.stack.index(outside[1]) == seen.stack.index(outside[0]) + 1
        return outside[is_direct]
    return next(iter(outside), None)


def _message(seen: Seen, frame: Frame, sources: Sources) -> str:
    name, call = _spelled(seen, frame, sources), "call `{}()` before this"
    subject = f"`{name}`" if name else "the model" if seen.model.is_one_layer else seen.model.name
    to_eval, to_train = (
        call.format(f"{name}.{method}" if name else method) for method in ("eval", "train")
    )
    setter = next(iter(sources.own(seen.switch.stack)), None) if seen.switch else None
    set_at = ""
    if setter:
        file = (
            ""
            if setter.path == frame.path
            else f" of {os.path.relpath(setter.path, os.path.dirname(frame.path))}"
        )
        set_at = f" (set at line {setter.line}{file})"
    if isinstance(seen, TrainedInEvalMode):
        return f"{subject} was trained in eval mode after an evaluation{set_at}: {seen.layer}; {to_train}"
    if isinstance(seen, Exported):
        return f"`{seen.exporter}` fixed the model in train mode for good{set_at}: {seen.layer}; {to_eval}"
    return f"{subject} ran in train mode{set_at} and no gradient followed: {seen.layer}; {to_eval}"


def _spelled(seen: Seen, frame: Frame, sources: Sources) -> str | None:
    """The model as the reported line spells it, if that line calls it itself."""
    call = sources.call(frame)
    if (
        call is None
        or not isinstance(call.site.node, ast.Call)
        or seen.stack[0] != frame
        or isinstance(seen, Exported)
    ):
        return None
    function = call.site.node.func
    return (
        ast.unparse(function)
        if isinstance(function, ast.Name | ast.Attribute | ast.Subscript)
        else None
    )


def _shown(path: str) -> str:
    """Relative inside the current folder, which is how GitHub and editors want it."""
    return os.path.relpath(path) if path.startswith(os.path.join(os.getcwd(), "")) else path
