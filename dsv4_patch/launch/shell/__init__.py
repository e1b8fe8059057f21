"""Reads what a launch script would start. Nothing in it is ever run."""
