# Learn from the recipe's teacher or, without one, from the baseline.
policies:
  - distill: {temperature: 3, weight: 0.8}
