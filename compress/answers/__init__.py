"""What a model's outputs mean: the kinds of answer, how to tell them apart, and how models are compared by them."""
