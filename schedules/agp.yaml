# Automated gradual pruning: prune fast at first, then ever more slowly, and leave time to recover.
policies:
  - prune: {sparsity: 0.92, ramp: cubic, scope: global}
    end: 60%
