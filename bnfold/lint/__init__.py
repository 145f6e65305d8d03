"""Find train/eval mistakes in PyTorch code without running it.

docs/contributing-lint.md explains the analysis, and the names that this package uses. The package
imports neither PyTorch nor the rest of bnfold, so the pre-commit hook installs and starts fast.
"""

from bnfold.lint.cli import main

__all__ = ["main"]
