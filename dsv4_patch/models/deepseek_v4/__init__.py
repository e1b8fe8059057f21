"""Torch code for DeepSeek-V4."""
