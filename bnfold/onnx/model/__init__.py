"""ONNX's own objects: graphs, names, tensors, constants and shapes."""
