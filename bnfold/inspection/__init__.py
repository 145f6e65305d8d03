"""List a model's normalisation layers and judge their statistics. It knows no framework."""

THE_EXAMPLE = object()
"""Pass this as `inputs` to say that a PyTorch model's example call is real data."""
