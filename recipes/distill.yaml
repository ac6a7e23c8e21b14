# A small LeNet learns from a full-sized one. `control` also trains it alone, to show what the teacher added.
task: classification
seed: 0
model:
  name: lenet5
  args: {widths: [12, 24, 96]}
data: {name: fashion-mnist-sample, batch_size: 64}
teacher:
  model: {name: lenet5}
  train: {epochs: 30}
  crop: 1
  flip: true
control: true
train:
  epochs: 30
  validate_every: 100%  # 800 validation images are too few to choose between late epochs
  optimizer: {name: adamw, lr: 0.004, weight_decay: 0.05}
  lr_schedule: {name: one_cycle}
schedule: ../schedules/distill.yaml
