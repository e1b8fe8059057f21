"""The arithmetic of V4's caches, free of torch and vllm."""
