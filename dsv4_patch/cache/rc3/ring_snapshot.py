"""How the prefix cache stores a snapshot of a 0.13.0rc3 ring in blocks of the C4 pool.

In each C4 layer, a block has one page of KV entries and one page of indexer keys. The window of
any one layer fills a page of entries exactly. A C4 layer's compressor states go into its pages of
indexer keys. Those are integers, so no bit pattern is left behind to be read as a NaN.
"""

from dataclasses import dataclass
from math import ceil

from dsv4_patch.cache.copies import Copy

# For each of a layer's states: which block of the snapshot has it, and its place in that page.
# In order: the attention's values and scores, then the indexer's, which are a quarter of the size.
STATE_PLACES = ((0, 0), (1, 0), (2, 0), (2, 1))


@dataclass(frozen=True)
class RingCopy(Copy):
    """Copies a ring's state at a boundary into a snapshot's blocks, or back if `is_restore`."""

    ring: int
    boundary: int
    blocks: tuple[int, ...]
    is_restore: bool


def blocks_per_snapshot(windows: int, c4_layers: int) -> int:
    """Returns how many C4 blocks hold the states, and the windows of `windows` layers."""
    return max(ceil(windows / c4_layers), 1 + STATE_PLACES[-1][0])
