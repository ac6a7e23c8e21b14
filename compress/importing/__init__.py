"""Translating an ONNX file into an ordinary torch module, which all methods of compression then work on."""
