"""Which rows V4's kernels write and read in a step, and what each row of the cache holds."""

from typing import NamedTuple

import numpy as np

WINDOW, RING = 128, 384
_MOST_ROWS = 128
_SNAPSHOTS = -2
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

    def copy(self, source, destination):
        self._rows[destination] = self._rows[source]
        self._groups[destination] = self._groups[source]

    def put_snapshot(self, blocks, rows):
        self._rows[list(blocks)], self._groups[list(blocks)] = rows, _SNAPSHOTS

    def get_snapshot(self, blocks):
        """Each of its blocks has a whole copy, so that the loss of any one shows."""
        rows = self._rows[list(blocks)]
        return rows[0] * (rows == rows[0]).all()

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

    def __init__(self, slots, longest_decode):
        self._windows, self._states = np.zeros((2, slots + 1, RING), np.uint64)
        self._longest_decode = longest_decode

    def clear(self, slot):
        self._windows[slot] = self._states[slot] = 0

    def advance(self, slot, prefixes, start, end):
        """Returns the rows that were wrong. A chunk stores only its tail."""
        wrong = []
        for rings, cache in ((self._windows, _WINDOW), (self._states, _OVERLAP)):
            earlier = np.arange(cache.rows(start, end)[0], start)
            wrong += earlier[rings[slot, earlier % RING] != prefixes[earlier]].tolist()
            is_chunk = end - start > self._longest_decode
            tail = cache.rows(end, end)[0] - (cache is _WINDOW) if is_chunk else start
            kept = np.arange(max(start, tail), end)
            rings[slot, kept % RING] = prefixes[kept]
        return wrong

    def snapshot(self, slot, boundary):
        """The window's stamps, of which the state's must be the last four."""
        rows = np.arange(boundary - WINDOW, boundary) % RING
        is_whole = (self._states[slot, rows[-4:]] == self._windows[slot, rows[-4:]]).all()
        return self._windows[slot, rows] * is_whole

    def restore(self, slot, boundary, snapshot):
        rows = np.arange(boundary - WINDOW, boundary) % RING
        self.clear(slot)
        self._windows[slot, rows], self._states[slot, rows[-4:]] = snapshot, snapshot[-4:]


_WINDOW, _OVERLAP = Cache("window", 1, WINDOW), Cache("state", 4, WINDOW)
