# Train through int8 rounding. It pays most with few bits: try weight_bits: 4.
policies:
  - quantize: {method: qat}
