"""Attacks on the model itself, which keep the best point and stop once it is fooled."""
