"""Which rows of its state 0.13.0rc3's compressor kernel stores and reads, and where they are.

Each request has a *ring* of three blocks, with one row of compressor state per token position. A
*group* is the 4 or 128 positions that are compressed into one KV entry. A C4 entry also overlaps
the group before it.

A kernel call first stores the last of its rows: those of the unfinished group and, in C4, of the
group before. It then reads the earlier rows of each group that it completes. It finds them through
a block table that maps only the call's last three blocks.
"""

from collections.abc import Iterator
from typing import NamedTuple

from dsv4_patch.cache.layout import BLOCK_SIZE, C4_RATIO, C128_RATIO

RING_BLOCKS = 3
RING_ROWS = BLOCK_SIZE * RING_BLOCKS

# When the kernel splits its work into slices, it may store one more group than it must.
_MAX_C4_ROWS_STORED = 3 * C4_RATIO


class BlockMapping(NamedTuple):
    """An entry for the block table: the request's `block` is at `ring_block`.

    If that is not its `home` in the ring, `rows` must first be copied from there.
    """

    block: int
    ring_block: int
    rows: range

    @property
    def home(self) -> int:
        return self.block % RING_BLOCKS


def first_row_kept(end: int, ratio: int) -> int:
    """Returns the oldest position whose row the next call, which starts at `end`, can read."""
    return max(0, end // ratio * ratio - (ratio if ratio == C4_RATIO else 0))


def mappings_for_chunk(start: int, end: int) -> Iterator[BlockMapping]:
    """Yields the entries that the block table lacks for a chunk to read the rows before it.

    The kernel stores before it reads. If it stores into the block with those rows, they must move.
    """
    last = (end - 1) // BLOCK_SIZE
    written = {last % RING_BLOCKS, (end - _MAX_C4_ROWS_STORED) // BLOCK_SIZE % RING_BLOCKS}
    spare = min(set(range(RING_BLOCKS)) - written)
    oldest = min(first_row_kept(start, ratio) for ratio in (C4_RATIO, C128_RATIO))
    for block in range(oldest // BLOCK_SIZE, last - RING_BLOCKS + 1):
        offset = block * BLOCK_SIZE
        rows = range(max(0, oldest - offset), min(BLOCK_SIZE, start - offset))
        if not rows:
            return
        home = block % RING_BLOCKS
        yield BlockMapping(block, spare if home in written else home, rows)


def spans_lost_to_drafts(start: int, end: int, ratio: int) -> Iterator[range]:
    """Yields the rows that a verify step does not store, and that are needed after a rejection.

    The kernel stores a whole span when it is called with that span alone.
    """
    for group in range(start // ratio * ratio, first_row_kept(end, ratio), ratio):
        # Only C4 stores a group's last row, since only its overlap reads that row again.
        stop = group + ratio if ratio == C4_RATIO else group + ratio - 1
        if span := range(max(start, group), stop):
            yield span


def can_lose_rows(draft_tokens: int, ratio: int) -> bool:
    """Whether a verify step with this many draft tokens ever leaves a needed row unstored."""
    return any(
        any(spans_lost_to_drafts(start, start + draft_tokens + 1, ratio)) for start in range(ratio)
    )
