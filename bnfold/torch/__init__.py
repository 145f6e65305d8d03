"""The PyTorch adapter: it folds modules and exported programs."""
