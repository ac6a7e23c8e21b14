"""The deployment folder: an ONNX file that the usual loaders accept, the files they need with it, and a model card."""
