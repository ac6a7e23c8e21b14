# An ordinary recipe for a task and a model that live beside it.
task: inpainting.py:Inpainting
model: {name: inpainting.py:Filler}
data: {name: fashion-mnist-sample, batch_size: 64, mean: 0, std: 1}
pretrain: {epochs: 4}
train:
  epochs: 4
  optimizer: {name: adam, lr: 0.005}
  lr_schedule: {name: one_cycle}
schedule:
  policies:
    - prune: {pattern: filter, sparsity: 0.33}
    - thin: {}
    - prune: {sparsity: 0.5, ramp: cubic, scope: global}
      end: 60%
