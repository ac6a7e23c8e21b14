"""The search behind `optimize`, which measures each layer's sensitivity and compresses the model to a budget."""
