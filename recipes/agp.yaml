# LeNet-5 on the shipped Fashion-MNIST sample, pruned gradually. It needs no network.
task: classification
seed: 0
model: {name: lenet5}
data: {name: fashion-mnist-sample, batch_size: 64}
pretrain: {epochs: 8}
train:
  epochs: 12
  optimizer: {name: sgd, lr: 0.05, momentum: 0.9, weight_decay: 5e-4}
  lr_schedule: {name: one_cycle}
schedule: ../schedules/agp.yaml
track: {keep: 5}
export: {target: portable, pack: true}
