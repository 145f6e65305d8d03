"""`check_mode` and `require_eval`, and the ways to observe PyTorch that `watch` also uses."""
