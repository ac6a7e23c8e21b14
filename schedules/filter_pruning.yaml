# Remove half of each layer's filters, let the rest stand in for them, and fine-tune the smaller network.
policies:
  - prune: {pattern: filter, sparsity: 0.5, criterion: l2, refit: true}
  - thin: {}
