"""Patches that let the engine speak a model's chat format."""
