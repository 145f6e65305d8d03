"""The block rule: which tensors of a module a fold may change. Start with `rule.py`."""
