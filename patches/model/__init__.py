"""Patches that let the engine know a model."""
