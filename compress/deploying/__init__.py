"""The folder to ship: a file that the usual loaders take, what they need beside it, and a model card."""
