"""Patches that let the engine split a model across devices."""
