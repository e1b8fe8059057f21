"""Computes a sublayer's normalised input, and the coefficients that mix its output back in."""
