def _register_atb_extensions():
    """V4 uses none of them."""
