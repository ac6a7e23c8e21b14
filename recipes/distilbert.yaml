# DistilBERT on SST-2: head and MLP pruning, distillation and int8. It needs the transformers extra.
# Give the folder of train.tsv and dev.tsv with --set data.path=FOLDER. The reported figure is on dev.tsv.
task: classification
seed: 0
model: {name: transformers/distilbert/distilbert-base-uncased-finetuned-sst-2-english, weights: pretrained}
data: {name: table, path: ../sst2, inputs: [sentence], target: label, batch_size: 16, limit: 3200}
train:
  epochs: 1
  optimizer: {name: adamw, lr: 3e-5, weight_decay: 0.01}
  lr_schedule: {name: cosine, warmup: 10%}
schedule: ../schedules/transformer.yaml
