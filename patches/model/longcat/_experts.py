"""LongCat's expert layer, whose router runs once, before any rank shares its tokens."""

from typing import Any

import torch
from vllm.model_executor.layers import fused_moe


class ExpertsWithIdentities(torch.nn.Module):  # type: ignore[misc]
    """vllm-ascend sees only real experts, so each of its quantisations and dispatchers serves."""

    def __init__(
        self, config: Any, num_experts: int, top_k: int, prefix: str, **given: Any
    ) -> None:
        from vllm.model_executor.models.longcat_flash import LongcatRouter

        super().__init__()
        if config.zero_expert_type != "identity":
            raise ValueError(f"zero_expert_type is {config.zero_expert_type!r}, and not 'identity'")
        self.real_experts, self.top_k = num_experts, top_k
        self.scale = config.routed_scaling_factor
        self.router = LongcatRouter(config, config.zero_expert_num, torch.float32, f"{prefix}.gate")
        self.experts = fused_moe.FusedMoE(
            num_experts=num_experts,
            top_k=min(top_k, num_experts),
            renormalize=False,
            custom_routing_function=_take_the_chosen,
            prefix=f"{prefix}.experts",
            **given,
        )

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        scores = self.router(hidden_states.float()).softmax(dim=-1)
        chosen = (scores + self.router.e_score_correction_bias).topk(self.top_k).indices
        weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen) * self.scale)
        identities = weights[:, self.real_experts :].sum(dim=1, keepdim=True)
        real = weights[:, : self.real_experts].contiguous()
        # The experts' result comes back summed over the ranks, so this is added once.
        routed = self.experts(hidden_states=hidden_states, router_logits=real)
        return routed + (identities * hidden_states).to(routed.dtype)


def _take_the_chosen(gating_output: torch.Tensor, topk: int, **_: Any) -> Any:
    """Each identity's place goes to another real expert, with no weight, so that no id repeats."""
    return gating_output.topk(topk)
