"""What `doctor` needs only for vllm-ascend 0.13.0rc3."""
