"""The worker imports this, and uses it only for profiling."""

dynamic_profile = None
