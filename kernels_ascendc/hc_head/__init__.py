"""Merges the four residual streams into one at the end of the model, as a weighted sum."""
