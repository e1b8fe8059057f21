"""The arithmetic of vllm-ascend 0.13.0rc3's state ring and its two block pools."""
