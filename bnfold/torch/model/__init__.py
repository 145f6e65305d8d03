"""PyTorch's own objects: tensors, operators, copies of a model, example calls and training flags."""
