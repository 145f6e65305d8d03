"""Turn what a user's model or file raises into one of bnfold's own errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bnfold.errors import BnfoldError, first_line


@contextmanager
def failing_as(explain: Callable[[Exception], Exception]) -> Iterator[None]:
    """Raise `explain(error)` for an error in the block, unless it is bnfold's or a MemoryError."""
    try:
        yield
    except (BnfoldError, MemoryError):
        raise
    except Exception as error:
        raise explain(error) from error


def described(error: BaseException) -> str:
    """The error in one line, with its class."""
    return f"{type(error).__name__}: {first_line(error)}"
