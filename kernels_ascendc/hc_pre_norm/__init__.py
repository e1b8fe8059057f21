"""Before a sublayer: its normalised input, and the coefficients that mix its output back in."""
