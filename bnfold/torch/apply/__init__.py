"""What modules and exported programs share in applying a plan: new tensors, merges and replacement forwards."""
