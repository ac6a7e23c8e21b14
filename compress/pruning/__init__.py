"""Pruning, thinning, and the regularizers that prepare for them.

A pruner combines a criterion, a pattern, a ramp and a scope. Thinning then physically removes masked channels.
"""
