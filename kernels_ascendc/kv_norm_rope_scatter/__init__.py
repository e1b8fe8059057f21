"""Applies RMS norm and RoPE to each token's KV, and writes it to the sliding-window cache."""
