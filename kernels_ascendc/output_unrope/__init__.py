"""Copies attention's output to where its projection reads it, turning the RoPE back."""
