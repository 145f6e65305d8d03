"""Write the core's plan into the ONNX graph."""
