# LeNet-5 on the shipped Fashion-MNIST sample, fine-tuned through int8 rounding.
task: classification
seed: 0
model: {name: lenet5}
data: {name: fashion-mnist-sample, batch_size: 64}
pretrain:
  epochs: 8
  optimizer: {lr: 0.05}
train:
  epochs: 2
  optimizer: {name: sgd, lr: 0.005, momentum: 0.9, weight_decay: 5e-4}
  lr_schedule: {name: one_cycle}
schedule: ../schedules/qat.yaml
