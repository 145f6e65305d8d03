"""Make inputs for a model, and run it in ONNX Runtime."""
