"""An MTP layer's forward pass that reads and returns all the residual streams.

Between calls, a token's streams lie side by side in one row.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def forward(
    layer: torch.nn.Module,
    input_ids: torch.Tensor,
    positions: torch.Tensor,
    previous_streams: torch.Tensor,
    embedded: torch.Tensor,
    step: int,
) -> torch.Tensor:
    """Adds the next token's embedding to each stream, and runs the MTP block on the result."""
    streams = layer.h_proj(layer.hnorm(_unflattened(layer, previous_streams)))
    streams = streams + layer.e_proj(layer.enorm(embedded)).unsqueeze(1)
    return layer.mtp_block(positions, streams, None)[0].flatten(1)


def merge_streams(layer: torch.nn.Module, streams: torch.Tensor) -> torch.Tensor:
    """Merges the output of `forward` into the one hidden state that the LM head reads."""
    return layer.hc_head(
        _unflattened(layer, streams), layer.hc_head_fn, layer.hc_head_scale, layer.hc_head_base
    )


def _unflattened(layer: torch.nn.Module, streams: torch.Tensor) -> torch.Tensor:
    return streams.reshape(-1, layer.hc_mult, layer.config.hidden_size)
