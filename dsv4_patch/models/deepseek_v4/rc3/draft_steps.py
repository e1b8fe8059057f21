"""Finds where a draft token lies in its request's ring buffer, without waiting for the device."""

import torch

from dsv4_patch.cache.rc3.state_ring import RING_BLOCKS, RING_ROWS


def positions_and_slots(
    wanted: torch.Tensor, rings: torch.Tensor, max_model_len: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a position and a window slot for one token of each request.

    A `wanted` position past the context limit becomes the last valid one. Its slot is -1, so
    nothing is written for it.
    """
    is_inside = wanted < max_model_len
    positions = wanted.clamp(max=max_model_len - 1)
    slots = (rings * RING_ROWS + positions % RING_ROWS).masked_fill(~is_inside, -1)
    return positions, slots.int()


def ring_block_table(rings: torch.Tensor, columns: int) -> torch.Tensor:
    """Returns a block table that maps every block of each request to its place in the ring.

    Blocks share places, which is safe because the window is shorter than the ring.
    """
    blocks = torch.arange(columns, device=rings.device)
    return (rings[:, None] * RING_BLOCKS + blocks % RING_BLOCKS).int()
