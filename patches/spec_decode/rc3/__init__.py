"""Patches to vllm-ascend 0.13.0rc3's speculative decoding."""
