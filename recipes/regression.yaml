# An MLP that predicts how far a ball flies, thinned and quantized. The file takes and gives the table's own units.
# The table is simulated: a throw without drag, plus noise with a standard deviation of 0.5 m.
task: regression
seed: 0
model: {name: mlp}
data: {name: table, path: data/throws.csv, target: distance_m, batch_size: 32}
pretrain: {epochs: 40}
train:
  epochs: 20
  optimizer: {name: adamw, lr: 5e-3}
  lr_schedule: {name: cosine, warmup: 10%}
schedule: ../schedules/thin_int8.yaml
