"""Runs the compressor kernel only for the state that it stores."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class TokenSpans(NamedTuple):
    """Runs of consecutive tokens. The kernel treats each run as one request."""

    block_table: torch.Tensor
    # Where each run begins among the inputs. The last value is the number of inputs.
    offsets: torch.Tensor
    # The position of each run's first token.
    first_positions: torch.Tensor
    # Stands in for RoPE's sines and cosines, which affect only the kernel's unused output.
    angles: torch.Tensor


def store_state(
    compressor: torch.nn.Module,
    inputs: torch.Tensor,
    states: Sequence[torch.Tensor],
    spans: TokenSpans,
) -> None:
    """Stores the inputs' values and scores in the two `states`."""
    torch.ops._C_ascend.compressor(
        inputs,
        compressor.wkv.weight,
        compressor.wgate.weight,
        *states,
        compressor.ape,
        compressor.norm.weight,
        rope_sin=spans.angles,
        rope_cos=spans.angles,
        kv_block_table=spans.block_table,
        score_block_table=spans.block_table,
        cu_seqlens=spans.offsets,
        seqused=None,
        start_pos=spans.first_positions,
        rope_head_dim=compressor.rope_head_dim,
        cmp_ratio=compressor.compress_ratio,
        coff=1 + compressor.overlap,
        norm_eps=compressor.norm_eps,
        rotary_mode=2,
        enable_grad=False,
    )
