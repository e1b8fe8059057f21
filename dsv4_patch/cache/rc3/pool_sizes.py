"""Divides 0.13.0rc3's KV memory between its C4 pool and its C128 pool.

A C4 block holds 512 tokens and a C128 block holds 16,384. A request takes whole blocks of both. So
the C128 pool needs one spare block for each request that may run, on top of what the tokens need.
"""

from math import ceil
from typing import NamedTuple

from dsv4_patch.cache.layout import C4_RATIO, C128_RATIO

_C4_BLOCKS_PER_C128_BLOCK = C128_RATIO // C4_RATIO
# The largest share of the memory that spare C128 blocks may take from long contexts.
_MAX_SPARE_SHARE = 0.14


class Pools(NamedTuple):
    """A number for each pool. A count of blocks includes the pool's null block."""

    c4: int
    c128: int

    def longest_request(self, block_size: int) -> int:
        """Returns the most tokens that one request can have in pools of these many blocks."""
        return block_size * min(C4_RATIO * (self.c4 - 1), C128_RATIO * (self.c128 - 1))


def balanced(stock: Pools, block_bytes: Pools, requests: int, longest_in_c4_blocks: int) -> Pools:
    """Returns block counts that hold up to `requests` requests in no more memory than `stock`.

    If `stock` has room for the longest request, so has the result.
    """
    memory = stock.c4 * block_bytes.c4 + stock.c128 * block_bytes.c128

    def c128_blocks_for(c4_blocks: int) -> int:
        return 1 + ceil(c4_blocks / _C4_BLOCKS_PER_C128_BLOCK)

    wanted = c128_blocks_for(stock.c4 - 1) + requests - 1
    affordable = stock.c128 + int(memory * _MAX_SPARE_SHARE) // block_bytes.c128
    beside_longest = (memory - (1 + longest_in_c4_blocks) * block_bytes.c4) // block_bytes.c128
    needed = c128_blocks_for(min(longest_in_c4_blocks, stock.c4 - 1))
    c128 = max(needed, min(wanted, affordable, beside_longest))
    return Pools((memory - c128 * block_bytes.c128) // block_bytes.c4, c128)
