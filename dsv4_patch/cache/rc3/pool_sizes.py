"""Shares 0.13.0rc3's KV memory between its two pools.

A fine block holds 512 tokens and a coarse one 16,384, and a request takes whole blocks of both.
So beyond what its tokens need, the coarse pool needs a block for each request that may run.
"""

from math import ceil
from typing import NamedTuple

FINE_RATIO, COARSE_RATIO = 4, 128
_FINE_IN_A_COARSE = COARSE_RATIO // FINE_RATIO
# The most that spare coarse blocks may take from long contexts.
_SPARE_SHARE = 0.14


class Pools(NamedTuple):
    """A number for each pool. Counts of blocks include the pool's null block."""

    fine: int
    coarse: int

    def longest_request(self, rows_a_block: int) -> int:
        return rows_a_block * min(FINE_RATIO * (self.fine - 1), COARSE_RATIO * (self.coarse - 1))


def balanced(
    stock: Pools, block_bytes: Pools, sequences: int, longest_in_fine_blocks: int
) -> Pools:
    """It takes no more memory than `stock`, and keeps room for the longest request if it can."""
    memory = stock.fine * block_bytes.fine + stock.coarse * block_bytes.coarse

    def with_coarse(count: int) -> Pools:
        return Pools((memory - count * block_bytes.coarse) // block_bytes.fine, count)

    def coarse_for(fine_blocks: int) -> int:
        return 1 + ceil(fine_blocks / _FINE_IN_A_COARSE)

    wanted = coarse_for(stock.fine - 1) + sequences - 1
    affordable = stock.coarse + int(memory * _SPARE_SHARE) // block_bytes.coarse
    leaves_room = (memory - (1 + longest_in_fine_blocks) * block_bytes.fine) // block_bytes.coarse
    needed = coarse_for(min(longest_in_fine_blocks, stock.fine - 1))
    return with_coarse(max(needed, min(wanted, affordable, leaves_room)))
