"""Fold a `torch.nn.Module`, and keep its Python classes. `folding.py` lists the steps."""
