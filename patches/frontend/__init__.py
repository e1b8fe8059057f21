"""Patches for the API server: prompts, reply parsing, the three chat APIs and request checks."""
