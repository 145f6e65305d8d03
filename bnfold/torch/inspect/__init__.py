"""Inspect a model's norms, and measure their statistics again."""
