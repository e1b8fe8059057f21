"""What stands in for an NPU when real vllm and vllm-ascend run on a CPU."""
