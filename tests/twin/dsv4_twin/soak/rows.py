"""Which rows V4's kernels write and read in a step, and what each row of the cache holds."""

from typing import NamedTuple

import numpy as np

WINDOW, RING = 128, 384
_MOST_ROWS = 128
_WEIGHTS = np.random.default_rng(0).integers(1, 2**63, 1 << 20, dtype=np.uint64) | np.uint64(1)


def stamps(tokens, start=0, before=0):
    """For each position, a hash of all the tokens up to it."""
    terms = tokens.astype(np.uint64) * _WEIGHTS[start : start + len(tokens)]
    return terms.cumsum() + np.uint64(before)


class Cache(NamedTuple):
    """One KV group. Its kind is `window`, `entries`, or the compressor's `state`."""

    kind: str
    ratio: int
    rows_a_block: int

    def rows(self, start, end):
        """For the positions from `start` to `end`: the first row read, and the rows written."""
        if self.kind == "entries":
            return 0, start // self.ratio, end // self.ratio
        if self.kind == "window":
            return max(0, start - WINDOW + 1), start, end
        overlap = self.ratio if self.ratio == 4 else 0
        return max(0, start // self.ratio * self.ratio - overlap), start, end

    def contents(self, prefixes, first, last):
        if self.kind == "entries":
            return prefixes[(first + 1) * self.ratio - 1 : last * self.ratio : self.ratio]
        return prefixes[first:last]


class Pool:
    """Groups that share a pool share its memory, so one's write destroys another's block."""

    def __init__(self, blocks):
        self._rows = np.zeros((blocks, _MOST_ROWS), np.uint64)
        self._groups = np.full(blocks, -1)

    def write(self, group, rows_a_block, table, first, contents):
        """As on the device, a write to the null block is dropped."""
        indices = np.arange(first, first + len(contents))
        blocks = table[indices // rows_a_block]
        taken = blocks[self._groups[blocks] != group]
        self._rows[taken[np.diff(taken, prepend=-1) != 0]] = 0
        self._groups[blocks] = group
        self._rows[blocks, indices % rows_a_block] = contents
        self._groups[0] = -1

    def blocks_that_hold(self, group, rows_a_block, table, first, contents):
        """Those that have their last row already."""
        ends = np.arange(
            first - first % rows_a_block + rows_a_block, first + len(contents) + 1, rows_a_block
        )
        blocks = table[ends // rows_a_block - 1]
        return blocks[self._rows[blocks, rows_a_block - 1] == contents[ends - 1 - first]].tolist()

    def wrong_rows(self, group, rows_a_block, table, first, contents):
        indices = np.arange(first, first + len(contents))
        blocks = table[indices // rows_a_block]
        found = self._rows[blocks, indices % rows_a_block]
        return indices[(found != contents) | (self._groups[blocks] != group)]


class Rings:
    """0.13.0rc3 keeps a request's window and compressor state outside the pools."""

    def __init__(self, slots):
        self._rows = np.zeros((slots + 1, RING), np.uint64)

    def advance(self, slot, prefixes, start, end):
        """Returns the rows that were wrong."""
        earlier = np.arange(max(0, start - WINDOW + 1), start)
        wrong = earlier[self._rows[slot, earlier % RING] != prefixes[earlier]]
        kept = np.arange(max(start, end - RING), end)
        self._rows[slot, kept % RING] = prefixes[kept]
        return wrong
