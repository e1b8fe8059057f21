"""Typed views of vllm and vllm-ascend. Each difference between releases is named here once."""
