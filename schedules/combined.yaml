# The whole chain: fewer filters for speed, then few and small weights for size.
policies:
  - prune: {pattern: filter, sparsity: 0.4, criterion: reconstruction, refit: true}
  - thin: {}
  - prune: {sparsity: 0.7, ramp: cubic, scope: global}
    start: 10%
    end: 65%
  - distill: {teacher: baseline, temperature: 2, weight: 0.5}
  - quantize: {method: qat}
    start: 75%
