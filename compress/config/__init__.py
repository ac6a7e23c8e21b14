"""Reading and validating YAML settings. Nothing here imports torch."""
