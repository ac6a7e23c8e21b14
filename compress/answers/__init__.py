"""The kinds of answer (what a model's outputs mean), how the kind is inferred, and how models are compared by it."""
