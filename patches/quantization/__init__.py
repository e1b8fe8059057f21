"""Patches to how a quantised checkpoint is read."""
