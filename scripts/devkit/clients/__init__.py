"""Runs real clients against a real server: `scripts/clients`."""
