"""Compare two models, and time them."""
