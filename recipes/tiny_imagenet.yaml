# ResNet-18 on Tiny ImageNet, pruned gradually and quantized. Give the unpacked archive with --set data.path=...
task: classification
seed: 0
model: {name: torchvision/resnet18}
data: {name: tiny-imagenet, path: ../tiny-imagenet-200, batch_size: 256}
pretrain:
  epochs: 30
  optimizer: {lr: 0.2}
train:
  epochs: 20
  optimizer: {name: sgd, lr: 0.05, momentum: 0.9, weight_decay: 5e-4}
  lr_schedule: {name: one_cycle}
schedule:
  policies:
    - prune: {sparsity: 0.9, ramp: cubic, scope: global}
      end: 70%
    - distill: {teacher: baseline}
    - quantize: {method: ptq}
