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
schedule: ../schedules/combined.yaml
export: {target: portable, pack: true}
