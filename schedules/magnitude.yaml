# Prune each layer's small weights once, by a multiple of its standard deviation, then fine-tune.
policies:
  - prune: {threshold_std: 0.8}
