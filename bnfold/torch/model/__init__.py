"""Helpers for PyTorch's own objects: tensors, operators, modules and their example inputs."""
