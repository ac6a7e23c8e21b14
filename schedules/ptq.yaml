# int8 without training.
policies:
  - quantize: {method: ptq}
