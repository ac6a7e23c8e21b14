"""The policy kinds that count in whole epochs, as adapters over pruning and quantization."""
