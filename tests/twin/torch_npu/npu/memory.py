class NPUPluggableAllocator:
    """Named in an annotation. The twin has no sleep mode."""
