# A sentence encoder in int8, without labels: the metric is the cosine with the float model's embeddings, in percent.
# It needs the transformers extra. Give a table of sentences, such as the STS Benchmark's, with --set data.path=FOLDER.
seed: 0
model: {name: transformers/sentence-transformers/all-MiniLM-L6-v2, weights: pretrained}
data: {name: table, path: ../stsb}
train: {epochs: 0}
schedule: ../schedules/ptq.yaml
