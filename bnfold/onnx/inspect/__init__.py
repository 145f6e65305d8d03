"""Inspect an ONNX model: list its norms, and judge their statistics."""
