"""Patches that save kernel launches."""
