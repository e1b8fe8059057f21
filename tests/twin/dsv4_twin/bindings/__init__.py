"""Ties the twin's ops to the names that each release calls them by."""
