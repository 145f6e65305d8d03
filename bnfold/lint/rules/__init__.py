"""The linter's rules. Each `check` turns the trace of a file into mistakes."""

from bnfold.lint.rules import dropout, export, inference, switching, training

CHECKS = (inference.check, training.check, export.check, switching.check, dropout.check)
