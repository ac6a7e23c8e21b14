"""Pruning: criterion × pattern × ramp × scope, then thinning; and the regularizers that prepare for it."""
