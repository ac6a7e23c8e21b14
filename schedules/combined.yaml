# The whole chain, for LeNet-5: fewer filters for speed, then few and small weights for size.
policies:
  - prune: {pattern: filter, sparsity: 0.6, criterion: reconstruction, refit: true, targets: [conv1]}
  - prune: {pattern: filter, sparsity: 0.36, criterion: taylor, targets: [conv2], ramp: cubic}
    end: 1
    every: 0.1
  - prune: {pattern: filter, sparsity: 0.872, criterion: taylor, targets: [fc1], ramp: cubic}
    end: 1
    every: 0.1
  - thin: {}
    start: 1
  - prune: {sparsity: 0.8, ramp: cubic, scope: global}
    start: 20%
    end: 65%
    every: 20 steps
  - distill: {teacher: baseline, temperature: 2, weight: 0.5}
  - quantize: {method: qat, weight_bits: 4, overrides: [{targets: [conv1], weight_bits: 8}]}
    start: 75%
