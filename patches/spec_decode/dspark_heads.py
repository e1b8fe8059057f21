"""Keeps the target's embedding and heads from overwriting DSpark's own.

DSpark's weight loader writes both sets to the same parameters, so the shard that is read last wins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from dsv4_patch.models.deepseek_v4.drafter_weights import preferring_own_heads
from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.patches._servers import drafts_with_dspark

if TYPE_CHECKING:
    import torch

_DRAFTER = "vllm_ascend.models.deepseek_v4.dspark"

patch = Patch(
    "dspark-heads",
    symptom="in some shard orders, the target's heads overwrite the drafter's.",
    releases={"vllm-ascend": ">=0.27.1rc1,<0.35.0rc1"},
    upstream="vllm-ascend issue 17094, fixed in 0.35.0rc1",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=drafts_with_dspark,
    guards=Guards.SPEED,
    needed_with=_DRAFTER,
    not_needed_with=f"{_DRAFTER}:_duplicate_context_wkv_weights",
)


@patch.wraps(f"{_DRAFTER}:DSparkDeepseekV4ForCausalLM.load_weights")
def prefer_the_drafters_heads(
    load: Callable[..., object],
    drafter: torch.nn.Module,
    weights: Iterable[tuple[str, torch.Tensor]],
) -> object:
    return load(drafter, preferring_own_heads(weights))
