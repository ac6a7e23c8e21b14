# Remove a quarter of the filters at the start, fine-tune, and quantize to int8.
policies:
  - prune: {pattern: filter, sparsity: 0.25, criterion: reconstruction, refit: true}
  - thin: {}
  - quantize: {method: ptq}
