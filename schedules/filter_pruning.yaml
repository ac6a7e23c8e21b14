# Mask half of each layer's filters bit by bit, remove them, and fine-tune the smaller network.
policies:
  - prune: {pattern: filter, sparsity: 0.5, ramp: cubic, criterion: taylor, score_batches: 4}
    end: 20%
    every: 2%
  - thin: {}
    start: 20%
