"""The launch rules that only vllm-ascend 0.13.0rc3 needs."""
