"""Applies RMS norm and RoPE to each query head, in place."""
