# LeNet-5 on the shipped Fashion-MNIST sample, pruned once by magnitude and fine-tuned.
task: classification
seed: 0
model: {name: lenet5}
data: {name: fashion-mnist-sample, batch_size: 64}
pretrain:
  epochs: 8
  optimizer: {lr: 0.05}
train:
  epochs: 4
  optimizer: {name: sgd, lr: 0.02, momentum: 0.9, weight_decay: 5e-4}
  lr_schedule: {name: one_cycle}
schedule:
  # The `magnitude` schedule, with amounts for each of LeNet-5's layers.
  policies:
    - prune: {threshold_std: 0.5, targets: ["conv*"]}
    - prune: {threshold_std: 1.2, targets: ["fc*"]}
