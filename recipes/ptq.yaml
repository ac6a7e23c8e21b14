# LeNet-5 on the shipped Fashion-MNIST sample, quantized to int8 after training.
task: classification
seed: 0
model: {name: lenet5}
data: {name: fashion-mnist-sample, batch_size: 64}
pretrain:
  epochs: 8
  optimizer: {name: sgd, lr: 0.05, momentum: 0.9, weight_decay: 5e-4}
  lr_schedule: {name: one_cycle}
train: {epochs: 0}
schedule: ../schedules/ptq.yaml
