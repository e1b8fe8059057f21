"""Patches that make a model compute with fewer launches."""
