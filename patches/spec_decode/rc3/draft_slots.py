"""Pads a slot mapping that the proposer would read past the end of.

Before its second draft token, the proposer looks up each request's last token in the slot mapping
of the compressed KV cache. That mapping has a slot for only every fourth token, so a large batch
overruns it. The padding is harmless: the drafter has no compressed cache, and never uses the slots.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches.rc3._declaration import PROPOSER, rc3_patch
from dsv4_patch.patches.spec_decode.rc3._upstream import MtpProposer

patch = rc3_patch(
    "draft-slots",
    symptom="with 2 or more speculative tokens, a decode batch of over a quarter of "
    "--max-num-batched-tokens can stop the engine.",
    upstream="the proposer of 0.20.2rc1 has no such buffer",
)


@patch.wraps(f"{PROPOSER}._propose")
def pad_the_slot_mapping(
    propose: Callable[..., object], proposer: MtpProposer, **kwargs: Any
) -> object:
    metadata = kwargs["common_attn_metadata"]
    missing = len(kwargs["target_token_ids"]) - len(metadata.slot_mapping)
    if proposer.use_compress and proposer.num_speculative_tokens > 1 and missing > 0:
        from torch.nn.functional import pad

        metadata.slot_mapping = pad(metadata.slot_mapping, (0, missing), value=-1)
    return propose(proposer, **kwargs)
