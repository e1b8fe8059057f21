"""Gives a drafter the target's embedding and LM head, if the checkpoint has no copies for it.

DeepSeek's drafters share both with the target model. vllm-ascend handles that for some number
formats only. With any other format it loads nothing into them, and the drafter computes with
uninitialised memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from dsv4_patch.checkpoint import MTP_COPIES, dspark_copies
from dsv4_patch.models.deepseek_v4.drafter_weights import with_missing_copies
from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
    RC3_MODEL,
)
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import drafts_for_v4

if TYPE_CHECKING:
    import torch

_MTP = f"{MODEL}.mtp:DeepSeekV4MTP.load_weights | {MODEL}_mtp:DeepSeekV4MTP.load_weights"
# From 0.27.1rc1, DSpark is in another module and needs no patch.
_DSPARK = f"{MODEL}_dspark:DSparkDeepseekV4ForCausalLM.load_weights"

patch = Patch(
    "draft-embeddings",
    symptom="a drafter with no copies of the embedding and LM head uses uninitialised weights.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="for DSpark, fixed in 0.27.1rc1",
    delete_when="both drafters share the target's weights in every number format",
    affects=drafts_for_v4,
    guards=Guards.SPEED,
    # On 0.13.0rc3, checkpoint-check refuses such a checkpoint.
    not_needed_if=(RC3_MODEL,),
    unsupported_if=(NO_V4_MODEL,),
)
# vllm builds the drafter that is registered.
patch.relies_on(
    "vllm_ascend.models", f"'{MODEL}.mtp:DeepSeekV4MTP'", f"'{MODEL}_mtp:DeepSeekV4MTP'"
)


@patch.wraps(_MTP, pinned=False)
def load_mtp_with_copies(
    load: Callable[..., object],
    drafter: torch.nn.Module,
    weights: Iterable[tuple[str, torch.Tensor]],
) -> object:
    return load(drafter, with_missing_copies(weights, MTP_COPIES))


@patch.wraps(_DSPARK, pinned=False, optional=True)
def load_dspark_with_copies(
    load: Callable[..., object],
    drafter: torch.nn.Module,
    weights: Iterable[tuple[str, torch.Tensor]],
) -> object:
    copies = dspark_copies(drafter.model.num_dspark_layers)
    return load(drafter, with_missing_copies(weights, copies))
