"""The exceptions that bnfold raises on purpose. Each message is one line that names the fix.

Some carry a result: a `Finding` says what is wrong with one layer and how to mend it, and a
`Report` is the whole account of a fold. They pass it on to `Exception`, so that they survive
pickling between processes, and make their message from it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bnfold.report.types import Finding, Report, some


class BnfoldError(Exception):
    """The base of every error that bnfold raises on purpose.

    Example:
        try:
            bnfold.fold("model.onnx").save("folded.onnx")
        except bnfold.BnfoldError as error:
            print(error)
    """


class InputError(BnfoldError):
    """A file, model or argument that bnfold cannot work with, or an output that it cannot write."""


class TrainingModeError(BnfoldError):
    """A BatchNorm or Dropout is in training mode.

    Attributes:
        findings: A `Finding` for each such layer.
    """

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(findings)
        self.findings = tuple(findings)

    def __str__(self) -> str:
        names = [f"'{finding.layer}'" for finding in self.findings]
        first_five = some(names, most=5)
        return f"in training mode: {first_five}. {self.findings[0].remedy}"


class _CheckError(BnfoldError):
    """A fold was made, but its verification did not pass."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        assert self.report.verification is not None
        return self.report.verification.message


class VerificationError(_CheckError):
    """The folded model does not match its source, so `fold` does not return it.

    Attributes:
        report: The fold's `Report`. Its `verification` names the change at fault.
    """


class CannotVerifyError(_CheckError):
    """The folded model could not be compared with its source. `verify=False` folds it anyway.

    Attributes:
        report: The fold's `Report`. Its `verification` says why.
    """


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into an `InputError` that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, which is not installed. Install bnfold with its "
            f"'{extra}' extra: in its checkout, pip install \".[{extra}]\""
        ) from None


def first_line(error: BaseException) -> str:
    """Another library's error as one line of at most 400 characters, to quote in one of ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__
