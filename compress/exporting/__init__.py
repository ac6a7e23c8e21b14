"""Writing ONNX files, packing their sparse weights, and checking them in ONNX Runtime."""
