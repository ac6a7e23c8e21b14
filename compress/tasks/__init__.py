"""Tasks: each owns its data, loss and metric."""
