"""Catch train/eval mistakes in a running PyTorch program: `watch`, `check_mode`, `require_eval`."""
