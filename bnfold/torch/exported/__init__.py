"""Fold a `torch.export.ExportedProgram`, with the tables and the core that modules use."""

from bnfold.torch.exported.folding import FoldedExported
from bnfold.torch.exported.running import exported_examples, runnable

__all__ = ["FoldedExported", "exported_examples", "runnable"]
