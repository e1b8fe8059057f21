"""Reads the profiler's CSV files, and says which settings they show. The rules are rules.json."""
