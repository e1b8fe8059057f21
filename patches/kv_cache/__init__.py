"""Patches that let the engine store a model's state."""
