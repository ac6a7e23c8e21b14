# LeNet-5 on all of Fashion-MNIST: filter pruning, thinning, AGP, distillation, QAT and packing.
task: classification
seed: 0
model: {name: lenet5}
data: {name: fashion-mnist, batch_size: 128}
pretrain: {epochs: 8}
train:
  epochs: 24
  optimizer: {name: sgd, lr: 0.05, momentum: 0.9, weight_decay: 5e-4}
  lr_schedule: {name: one_cycle, warmup: 15%}
schedule:
  # The `combined` schedule, with amounts for each of LeNet-5's layers.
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
export: {target: portable, pack: true}
