"""Patches to the KV cache, the scheduler that allocates it, and the connectors that move it."""
