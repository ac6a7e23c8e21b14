"""Integer quantization: one placement of quantizers, calibrated after training or trained through."""
