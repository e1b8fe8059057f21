"""Keeps the target's embedding and heads from overwriting DSpark's own.

DSpark's weight loader writes both sets to the same parameters, so the shard that is read last wins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from dsv4_patch.models.deepseek_v4.drafter_weights import preferring_own_heads
from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.overlay.seams import member
from dsv4_patch.patches._evidence import (
    NO_DSPARK,
    NO_V4_MODEL,
)
from dsv4_patch.patches._seams import DSPARK_MODEL
from dsv4_patch.patches._servers import drafts_with_dspark

if TYPE_CHECKING:
    import torch

_DRAFTERS = [f"{module}:DSparkDeepseekV4ForCausalLM" for module in DSPARK_MODEL.split(" | ")]
_LOAD = member(" | ".join(_DRAFTERS), "load_weights")
_FIXED = Evidence(
    "the loader keeps the drafter's own heads",
    has(
        _LOAD,
        "name in loaded_head_names",
        "name == 'head.weight' and not self.has_own_lm_head",
    ),
)

patch = Patch(
    "dspark-heads",
    symptom="in some shard orders, the target's heads overwrite the drafter's.",
    releases={"vllm-ascend": ">=0.27.1rc1,<0.35.0rc1"},
    upstream="vllm-ascend issue 17094, fixed in 0.35.0rc1",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=drafts_with_dspark,
    guards=Guards.SPEED,
    not_needed_if=(_FIXED,),
    unsupported_if=(NO_V4_MODEL, NO_DSPARK),
)
# vllm builds the drafter that is registered.
patch.relies_on("vllm_ascend.models", *map(repr, _DRAFTERS))


@patch.wraps(_LOAD, pinned=False)
def prefer_the_drafters_heads(
    load: Callable[..., object],
    drafter: torch.nn.Module,
    weights: Iterable[tuple[str, torch.Tensor]],
) -> object:
    return load(drafter, preferring_own_heads(weights))
