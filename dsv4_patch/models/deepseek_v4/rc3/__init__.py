"""Torch code for DeepSeek-V4 that only vllm-ascend 0.13.0rc3 needs."""
