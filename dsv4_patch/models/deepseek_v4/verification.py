"""Verifies draft tokens against tokens that were sampled from the target model's logits."""

from itertools import accumulate
from typing import NamedTuple

import torch

from dsv4_patch.models.deepseek_v4.output_tokens import NO_TOKEN


class Verified(NamedTuple):
    """The result of verifying a batch.

    Each tensor has a row per request, and one column more than the most draft tokens.
    """

    # The tokens to output, padded with NO_TOKEN.
    tokens: torch.Tensor
    # The row of the logits that each token was sampled from, and whether the token is output.
    logit_rows: torch.Tensor
    is_kept: torch.Tensor


def verify(sampled: torch.Tensor, drafted: torch.Tensor, draft_counts: list[int]) -> Verified:
    """Keeps each request's sampled tokens, up to and including the first that was not drafted.

    `sampled` and `drafted` are flat, one request after another. A request has one sampled token for
    each of its draft tokens, and one more.
    """
    device = sampled.device
    layout = torch.tensor([draft_counts, list(accumulate(draft_counts))])
    count, end = layout.to(device, non_blocking=True).unsqueeze(2)
    depth = torch.arange(max(draft_counts) + 1, device=device)
    draft_indices = end - count + torch.minimum(depth, count)
    # Each earlier request has one more sampled token than it has draft tokens.
    rows = draft_indices + torch.arange(len(draft_counts), device=device).unsqueeze(1)
    tokens = sampled[rows]
    differs = tokens != drafted[draft_indices.clamp(max=len(drafted) - 1)]
    is_last = ((depth >= count) | differs).int()
    is_kept = is_last.cumsum(1) == is_last
    return Verified(tokens.masked_fill(~is_kept, NO_TOKEN), rows, is_kept)
