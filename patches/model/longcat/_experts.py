"""Builds LongCat's expert layer from vllm's router and vllm's fused experts."""

from typing import Any

import torch
from transformers import LongcatFlashConfig
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.models import longcat_flash

from dsv4_patch.models.longcat.experts import ExpertsWithIdentities, take_chosen_experts


class LongcatMoe(ExpertsWithIdentities):
    """Takes the arguments of vllm's class of this name."""

    def __init__(
        self, config: LongcatFlashConfig, num_experts: int, top_k: int, prefix: str, **kwargs: Any
    ) -> None:
        if config.zero_expert_type != "identity":
            raise ValueError(f"zero_expert_type is {config.zero_expert_type!r}, and not 'identity'")
        router = longcat_flash.LongcatRouter(
            config, config.zero_expert_num, torch.float32, f"{prefix}.gate"
        )
        experts = fused_moe.FusedMoE(
            num_experts=num_experts,
            top_k=min(top_k, num_experts),
            renormalize=False,
            custom_routing_function=take_chosen_experts,
            prefix=f"{prefix}.experts",
            **kwargs,
        )
        super().__init__(router, experts, num_experts, top_k, config.routed_scaling_factor)
