"""Drive the fold of a `torch.nn.Module`, and save and rebuild the result."""
