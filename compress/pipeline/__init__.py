"""The wiring: from a recipe to a run's folder. `running.py` reads top to bottom as a run does."""
