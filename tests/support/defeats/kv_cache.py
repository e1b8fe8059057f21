"""Defeats of the patches."""

DEFEATS = []
