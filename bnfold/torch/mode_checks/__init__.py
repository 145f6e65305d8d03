"""Catch train/eval mistakes while a model runs."""
