"""Checks of a live server, over HTTP alone."""
