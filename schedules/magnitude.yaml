# Prune each layer's small weights once, by a multiple of its standard deviation, then fine-tune.
policies:
  - prune: {threshold_std: 0.5, targets: ["conv*"]}
  - prune: {threshold_std: 1.2, targets: ["fc*"]}
