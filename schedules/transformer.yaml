# Remove half of the attention heads and MLP units, recover by distillation, and quantize to int8.
policies:
  - prune: {pattern: filter, sparsity: 0.5, criterion: reconstruction, refit: true}
  - thin: {}
  - distill: {teacher: baseline, temperature: 2, weight: 0.9}
  - quantize: {method: ptq}
