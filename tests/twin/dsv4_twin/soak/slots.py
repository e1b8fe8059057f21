"""Which KV cache slots V4's kernels write and read in a step, and the stamp in each slot."""

from math import ceil
from typing import NamedTuple

import numpy as np

WINDOW, RING_SLOTS = 128, 384
_MAX_SLOTS_PER_BLOCK = 128
_ROW_BYTES = 8 * (1 + _MAX_SLOTS_PER_BLOCK)
_ALIGNMENT = 2 << 20
# In place of a group's number, for a block that holds no KV, and for one that holds a snapshot.
_NO_GROUP, _SNAPSHOTS = -1, -2
_WEIGHTS = np.random.default_rng(0).integers(1, 2**63, 1 << 20, dtype=np.uint64) | np.uint64(1)


def stamps(tokens, start=0, before=0):
    """Returns for each position a hash of all the tokens up to it."""
    terms = tokens.astype(np.uint64) * _WEIGHTS[start : start + len(tokens)]
    return terms.cumsum() + np.uint64(before)


class Group(NamedTuple):
    """One KV cache group. Its kind is `window`, compressed `entries`, or compressor `state`."""

    kind: str
    ratio: int
    slots_per_block: int

    def slots(self, start, end):
        """Returns the first slot that these positions read, and the range that they write."""
        if self.kind == "entries":
            return 0, start // self.ratio, end // self.ratio
        if self.kind == "window":
            return max(0, start - WINDOW + 1), start, end
        overlap = self.ratio if self.ratio == 4 else 0
        return max(0, start // self.ratio * self.ratio - overlap), start, end

    def contents(self, prefixes, first, last):
        """Returns the stamps that belong in a range of slots, given those of all positions."""
        if self.kind == "entries":
            return prefixes[(first + 1) * self.ratio - 1 : last * self.ratio : self.ratio]
        return prefixes[first:last]


class Pool:
    """The stamps in one block pool. A group's write destroys what another had in that block."""

    def __init__(self, blocks):
        # A row has a block's stamps and its group, so that a real connector can move both.
        spare_rows = ceil(_ALIGNMENT / _ROW_BYTES)
        self.memory = np.zeros((spare_rows + blocks, 1 + _MAX_SLOTS_PER_BLOCK), np.int64)
        # A connector rounds the cache's address down.
        self.first_row = spare_rows
        self._rows = self.memory[spare_rows:]
        self._stamps, self._groups = self._rows[:, 1:].view(np.uint64), self._rows[:, 0]
        self._groups[:] = _NO_GROUP

    def block_at(self, address):
        return (address - self._rows.ctypes.data) // _ROW_BYTES

    def clear_the_null_block(self):
        self._groups[0] = _NO_GROUP

    def write(self, group, slots_per_block, table, first, contents):
        """Stamps the slots from `first` on. A write to the null block is lost, as on the device."""
        indices = np.arange(first, first + len(contents))
        blocks = table[indices // slots_per_block]
        taken = blocks[self._groups[blocks] != group]
        self._stamps[taken[np.diff(taken, prepend=-1) != 0]] = 0
        self._groups[blocks] = group
        self._stamps[blocks, indices % slots_per_block] = contents
        self.clear_the_null_block()

    def copy(self, source, destination):
        self._stamps[destination] = self._stamps[source]
        self._groups[destination] = self._groups[source]

    def put_snapshot(self, blocks, snapshot):
        """Stores all of the snapshot in each of its blocks, so that the loss of any one shows."""
        self._stamps[list(blocks)], self._groups[list(blocks)] = snapshot, _SNAPSHOTS

    def get_snapshot(self, blocks):
        """Returns the snapshot, or zeros if its blocks no longer agree."""
        copies = self._stamps[list(blocks)]
        return copies[0].copy() if (copies == copies[0]).all() else np.zeros_like(copies[0])

    def full_blocks_that_hold(self, group, slots_per_block, table, first, contents):
        """Returns the blocks whose last slot already has what this write would put there."""
        first_end = first - first % slots_per_block + slots_per_block
        ends = np.arange(first_end, first + len(contents) + 1, slots_per_block)
        blocks = table[ends // slots_per_block - 1]
        last_stamps = self._stamps[blocks, slots_per_block - 1]
        return blocks[last_stamps == contents[ends - 1 - first]].tolist()

    def wrong_slots(self, group, slots_per_block, table, first, contents):
        indices = np.arange(first, first + len(contents))
        blocks = table[indices // slots_per_block]
        found = self._stamps[blocks, indices % slots_per_block]
        return indices[(found != contents) | (self._groups[blocks] != group)]


class Rings:
    """The stamps in 0.13.0rc3's rings, which hold each request's window and compressor state."""

    def __init__(self, rings, max_decode_tokens):
        self._windows, self._states = np.zeros((2, rings + 1, RING_SLOTS), np.uint64)
        self._max_decode_tokens = max_decode_tokens

    def clear(self, ring):
        self._windows[ring] = self._states[ring] = 0

    def advance(self, ring, prefixes, start, end):
        """Reads and writes as one step does. Returns the positions whose stamps were wrong."""
        wrong = []
        for stored, group in ((self._windows, _WINDOW), (self._states, _C4_STATE)):
            earlier = np.arange(group.slots(start, end)[0], start)
            wrong += earlier[stored[ring, earlier % RING_SLOTS] != prefixes[earlier]].tolist()
            # A prefill chunk stores only its last positions.
            is_chunk = end - start > self._max_decode_tokens
            tail = group.slots(end, end)[0] - (group is _WINDOW) if is_chunk else start
            kept = np.arange(max(start, tail), end)
            stored[ring, kept % RING_SLOTS] = prefixes[kept]
        return wrong

    def snapshot(self, ring, boundary):
        """Returns the window's stamps, or zeros if the state does not have the last four too."""
        slots = np.arange(boundary - WINDOW, boundary) % RING_SLOTS
        window = self._windows[ring, slots]
        is_complete = (self._states[ring, slots[-4:]] == window[-4:]).all()
        return window if is_complete else np.zeros_like(window)

    def restore(self, ring, boundary, snapshot):
        slots = np.arange(boundary - WINDOW, boundary) % RING_SLOTS
        self.clear(ring)
        self._windows[ring, slots], self._states[ring, slots[-4:]] = snapshot, snapshot[-4:]


_WINDOW, _C4_STATE = Group("window", 1, WINDOW), Group("state", 4, WINDOW)
