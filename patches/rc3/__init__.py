"""What the patches for vllm-ascend 0.13.0rc3 share, across areas."""
