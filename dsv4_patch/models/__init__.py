"""Model code. It may import torch, and never vllm or vllm-ascend."""
