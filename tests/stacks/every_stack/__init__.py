"""A package, so that the last stack's servers stop before other tests need the memory."""
