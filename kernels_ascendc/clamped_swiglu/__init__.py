"""Computes SwiGLU with V4's limit: the gate has an upper bound, and the other half has both."""
