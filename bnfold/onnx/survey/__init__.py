"""Inspect a model: list its norms, and judge their statistics."""
