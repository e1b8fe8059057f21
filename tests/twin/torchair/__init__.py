"""The names that vllm-ascend patches as a worker starts. The twin compiles no graph with them."""

from torchair import fx_summary

__all__ = ["fx_summary"]
