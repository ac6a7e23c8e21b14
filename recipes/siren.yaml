# A SIREN learns the shipped photograph while AGP removes most of its weights. For your own: --set data.path=photo.jpg
task: siren
seed: 0
model:
  name: siren
  args: {width: 96, depth: 4, omega: 30, frequencies: 8}
data: {name: image, batch_size: 2048}
pretrain: {epochs: 60}
train:
  epochs: 120
  optimizer: {name: muon, lr: 1e-3}
  lr_schedule: {name: linear, warmup: 3%}
schedule:
  policies:
    - prune: {sparsity: 0.7, ramp: cubic, scope: global, exclude: [output]}
      end: 60%
