"""V4's three flags for a vllm that lacks them: 0.13.0, and the `deepseekv4` image's 0.18.0."""
