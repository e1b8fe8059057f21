"""Makes the drafter continue from a request's first token when a verify step gave it no token.

In that case the stock proposer counts all of the request's tokens in the step as rejected. It then
uses the index before them, which belongs to another request or lies before the buffer. DSpark reads
its positions from there, and a position out of range stops the engine. MTP writes its next token
there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.seams import member
from dsv4_patch.patches._adapters.proposer import MTP_PROPOSER_BASES, Proposer
from dsv4_patch.patches._effects import expect_on_the_proposer
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
    ONLY_V2_RUNNER,
)
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import drafts_for_v4, drafts_with_dspark, drafts_with_mtp

if TYPE_CHECKING:
    import torch

_PREPARE = member(MTP_PROPOSER_BASES, "prepare_inputs_padded")

patch = Patch(
    "discarded-step",
    symptom="after a discarded step, the drafter takes a position from outside the request.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.35.0rc1"},
    upstream="for DSpark, vllm-ascend pull request 16636, in 0.27.1rc1 and from 0.29.0rc1",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=drafts_for_v4,
    not_needed_if=(ONLY_V2_RUNNER,),
    unsupported_if=(NO_V4_MODEL,),
)
patch.uses(_PREPARE, "valid_sampled_tokens_count")
patch.relies_on(RUNNER, "self.drafter.prepare_inputs_padded(..., valid_sampled_tokens_count)")
expect_on_the_proposer(patch, _PREPARE, lambda c: drafts_with_mtp(c) or drafts_with_dspark(c))


@patch.wraps(_PREPARE, pinned=False)
def count_at_least_one_token(
    prepare: Callable[..., object],
    proposer: Proposer,
    attention_metadata: object,
    drafts: object,
    valid_counts: torch.Tensor,
) -> object:
    if drafts_for_v4(proposer.vllm_config):
        # This makes a copy, so the runner keeps the true counts.
        valid_counts = valid_counts.clamp(min=1)
    return prepare(proposer, attention_metadata, drafts, valid_counts)
