"""Patches to vllm-ascend 0.13.0rc3's own scheduler and KV cache."""
