"""Turn an ONNX graph into the core's graph. `table.py` has a row for each operator."""
