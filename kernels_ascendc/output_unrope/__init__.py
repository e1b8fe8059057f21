"""Copies attention's output into the input of the output projection, and undoes RoPE."""
