"""DeepSeek-V4 patches for vllm and vllm-ascend. Every Python start imports this: keep it empty."""
