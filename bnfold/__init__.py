"""Fold BatchNorm out of ONNX and PyTorch models, verify the result, and catch train/eval mistakes.

    result = bnfold.fold("model.onnx")  # or bnfold.fold(module.eval(), (example,))
    print(result.report.batch_norms)
    result.save("folded.onnx")

Start with `help(bnfold.fold)`. The names in `__all__` are the whole public API. They load on first
use, so that `import bnfold` stays cheap for the pre-commit hook.
"""

TYPE_CHECKING = False  # importing typing would slow the pre-commit hook's start
if TYPE_CHECKING:
    from bnfold.api import (
        FoldResult,
        bench,
        check_mode,
        fold,
        inspect,
        load,
        recalibrate,
        require_eval,
        verify,
        watch,
    )
    from bnfold.errors import (
        BnfoldError,
        CannotVerifyError,
        InputError,
        TrainingModeError,
        VerificationError,
    )
    from bnfold.report.types import Finding, Inspection, Report, Timing, Verification
    from bnfold.watching.reporting import ModeFinding

__version__ = "0.2.0"

__all__ = [
    "BnfoldError",
    "CannotVerifyError",
    "Finding",
    "FoldResult",
    "InputError",
    "Inspection",
    "ModeFinding",
    "Report",
    "Timing",
    "TrainingModeError",
    "Verification",
    "VerificationError",
    "bench",
    "check_mode",
    "fold",
    "inspect",
    "load",
    "recalibrate",
    "require_eval",
    "verify",
    "watch",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in __all__:
            for path in "errors", "report.types", "api", "watching.reporting":
                module = import_module(f"bnfold.{path}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module 'bnfold' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
