"""Building and scheduling compression policies, and replaying their structural edits on a new model."""
