"""Front-end patches for vllm 0.13.0, which vllm-ascend 0.13.0rc3 uses."""
