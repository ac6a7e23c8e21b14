"""Generating tokens one at a time, with a KV cache, from a torch model or from an ONNX file."""
