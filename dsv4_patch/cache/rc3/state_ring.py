"""What 0.13.0rc3's compressor kernel stores and fetches, and where.

Each request has a ring of three blocks for its compressor rows, one row a position. A call stores
only its tail: the unfinished group and, at ratio 4, the group before. It then fetches the earlier
rows of any group that it completes, through a block table that maps the call's last three blocks.
"""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

BLOCK = 128
RING_BLOCKS = 3
RING_ROWS = BLOCK * RING_BLOCKS
OVERLAPPING_RATIO = 4

# Where the kernel's work is cut into slices, it may store one more group than it must.
_LONGEST_OVERLAPPING_TAIL = 3 * OVERLAPPING_RATIO

# Where a snapshot keeps a layer's states, each as a page of indexer keys and a place in it: the
# attention's values and scores, then the indexer's, which are a quarter of the size.
STATE_PAGES = ((0, 0), (1, 0), (2, 0), (2, 1))


class Mapping(NamedTuple):
    """Logical `block` goes to `ring_block`, to which `rows` are first copied from their home."""

    block: int
    ring_block: int
    rows: range

    @property
    def home(self) -> int:
        return self.block % RING_BLOCKS


def first_row_kept(end: int, ratio: int) -> int:
    """The oldest position whose row a call that starts at `end` can fetch."""
    return max(0, end // ratio * ratio - (ratio if ratio == OVERLAPPING_RATIO else 0))


def mappings_for_chunk(start: int, end: int) -> Iterator[Mapping]:
    """What the block table lacks for a chunk to fetch the rows before it.

    The tail is stored before they are fetched, so if it lands in their block they must move.
    """
    last = (end - 1) // BLOCK
    written = {last % RING_BLOCKS, (end - _LONGEST_OVERLAPPING_TAIL) // BLOCK % RING_BLOCKS}
    spare = min(set(range(RING_BLOCKS)) - written)
    oldest = min(first_row_kept(start, ratio) for ratio in (OVERLAPPING_RATIO, BLOCK))
    for block in range(oldest // BLOCK, last - RING_BLOCKS + 1):
        rows = range(max(0, oldest - block * BLOCK), min(BLOCK, start - block * BLOCK))
        if not rows:
            return
        home = block % RING_BLOCKS
        yield Mapping(block, spare if home in written else home, rows)


def spans_lost_to_drafts(start: int, end: int, ratio: int) -> Iterator[range]:
    """The rows that a verify step does not store, and that a rejection would need.

    Each span is one that the kernel stores whole when it is given nothing else.
    """
    for group in range(start // ratio * ratio, first_row_kept(end, ratio), ratio):
        # Only an overlap reads the row that closes a group, and only an overlap stores it.
        stop = group + ratio - (ratio != OVERLAPPING_RATIO)
        if span := range(max(start, group), stop):
            yield span


def snapshot_blocks(windows: int, fine_layers: int) -> int:
    """A fine block has room for one layer's window in each ratio-4 layer."""
    return max(ceil(windows / fine_layers), 1 + STATE_PAGES[-1][0])


def can_lose_rows(drafts: int, ratio: int) -> bool:
    return any(any(spans_lost_to_drafts(at, at + drafts + 1, ratio)) for at in range(ratio))
