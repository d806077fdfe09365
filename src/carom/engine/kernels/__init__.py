"""Faster ways to compute a frozen layer and the gradient at its input."""
