"""Fold a `torch.export.ExportedProgram`, with the tables and the core that modules use."""
