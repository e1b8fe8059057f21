"""How a quantised checkpoint is read."""
