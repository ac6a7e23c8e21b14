"""Integer quantization, after training (PTQ) or during it (QAT). Both use the same placement of quantizers."""
