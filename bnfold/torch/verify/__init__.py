"""Compare and time PyTorch models."""
