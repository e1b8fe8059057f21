"""Patches to how the engine builds a model, and to the model's maths."""
