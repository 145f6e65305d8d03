"""The exceptions that bnfold raises on purpose. Each message is one line that names the fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bnfold.report.types import Finding, Report, some


class BnfoldError(Exception):
    """The base of every error below."""


class InputError(BnfoldError):
    """A file, model or argument that bnfold cannot work with, or an output that it cannot write."""


class TrainingModeError(BnfoldError):
    """A BatchNorm or Dropout is in training mode."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(findings)
        self.findings = tuple(findings)

    def __str__(self) -> str:
        names = some([f"'{finding.layer}'" for finding in self.findings], 5)
        return f"in training mode: {names}. {self.findings[0].remedy}"


class _CheckError(BnfoldError):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        assert self.report.verification is not None
        return self.report.verification.message


class VerificationError(_CheckError):
    """The folded model does not match its source. `report` says where."""


class CannotVerifyError(_CheckError):
    """The models could not be compared. `report` says why."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, which is not installed. "
            f"Install bnfold with its '{extra}' extra: in its checkout, pip install \".[{extra}]\""
        ) from None


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in one of ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__
