# A small U-Net that finds drawn discs and squares, thinned and quantized.
# For your own images/ and masks/: --set data.name=folder --set data.path=FOLDER
task: segmentation
seed: 0
model: {name: unet, args: {widths: [8, 16, 32]}}
data: {name: shapes, batch_size: 16}
pretrain: {epochs: 4}
train:
  epochs: 2
  optimizer: {name: adamw, lr: 1e-2}
  lr_schedule: {name: cosine, warmup: 10%}
schedule: ../schedules/thin_int8.yaml
