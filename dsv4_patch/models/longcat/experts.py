"""LongCat's expert layer. Some of its experts are the identity, and have no weights."""

from typing import Any

import torch
from torch import Tensor


class ExpertsWithIdentities(torch.nn.Module):  # type: ignore[misc]
    """Routes each token once, and passes only the real experts' weights to `experts`.

    The engine never sees an identity expert, so all its quantisations and dispatchers work.
    """

    def __init__(
        self,
        router: torch.nn.Module,
        experts: torch.nn.Module,
        real_experts: int,
        top_k: int,
        scale: float,
    ) -> None:
        """`experts` is the engine's fused layer, built to route with `take_chosen_experts`."""
        super().__init__()
        self.router, self.experts = router, experts
        self.real_experts, self.top_k, self.scale = real_experts, top_k, scale

    def forward(self, hidden_states: Tensor) -> Tensor:
        scores = self.router(hidden_states.float()).softmax(dim=-1)
        chosen = (scores + self.router.e_score_correction_bias).topk(self.top_k).indices
        weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen) * self.scale)
        identities = weights[:, self.real_experts :].sum(dim=1, keepdim=True)
        real = weights[:, : self.real_experts].contiguous()
        # The experts' result is already summed over the ranks, so the identity term counts once.
        routed = self.experts(hidden_states=hidden_states, router_logits=real)
        return routed + (identities * hidden_states).to(routed.dtype)


def take_chosen_experts(gating_output: Tensor, topk: int, **_: Any) -> tuple[Tensor, Tensor]:
    """Returns the weights and ids of `topk` different real experts for each token.

    A token that chose identity experts has fewer real ones. The rest are fillers with weight 0.
    """
    weights, ids = gating_output.topk(topk)
    return weights, ids
