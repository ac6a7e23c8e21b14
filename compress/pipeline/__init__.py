"""The pipeline from a recipe to a finished run's folder. Start with `running.py`, which has the stages in order."""
