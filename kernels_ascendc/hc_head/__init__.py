"""Merges the four residual streams at the end of the model, by gates that they choose."""
