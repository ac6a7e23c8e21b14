"""Training on several processes, on top of torch.distributed."""
