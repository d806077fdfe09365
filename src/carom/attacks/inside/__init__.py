"""Parts that work inside the network or the ensemble."""
