"""Kernels for vllm-ascend 0.13.0rc3 only. Later releases have their own ops for this work."""
