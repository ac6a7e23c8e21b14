"""Measurements of speed, memory and accuracy. Run them as `python -m benchmarks.NAME`."""
