"""Measuring how sensitive each layer is, and spending a budget accordingly."""
