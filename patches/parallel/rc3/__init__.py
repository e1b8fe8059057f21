"""Patches to how vllm-ascend 0.13.0rc3 splits V4 across devices."""
