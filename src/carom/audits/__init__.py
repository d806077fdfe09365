"""Measuring a model's own robust accuracy: the work, its folder and its results."""
