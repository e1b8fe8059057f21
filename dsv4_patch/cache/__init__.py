"""The logic of V4's KV cache and prefix cache. Nothing here imports torch or vllm."""
