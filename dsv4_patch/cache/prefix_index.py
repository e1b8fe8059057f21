"""Which prefixes can be resumed, and which are worth keeping.

A request can resume at any multiple of 128 tokens, given the compressed entries before it and a
*snapshot* of the window and compressor state there. Entries are only ever appended, so a block
serves every boundary that it has reached. A snapshot serves one, and costs as much as 1,500 tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dsv4_patch.cache.eviction_queue import Block, Shelf, Worth

STEP = 128
_SNAPSHOT = -1

Tables = Sequence[Sequence[Block]]
# Given a boundary, and whether it is worth any device work. None if the state there is gone.
Capture = Callable[[int, bool], tuple[Block, ...] | None]


class Entries(NamedTuple):
    """The KV group of one compression ratio."""

    tokens_a_block: int
    shelf: Shelf


class Hit(NamedTuple):
    length: int
    # For each group of entries. The last may be partly filled, and must then be copied.
    tables: Tables
    snapshot: tuple[Block, ...]
    # How far some earlier request had the same tokens.
    shared: int


MISS = Hit(0, (), (), 0)


@dataclass
class Journey:
    """A request, from its admission until it ends or is preempted."""

    # vllm's chained hashes, which cover the salt. It appends to them as the reply grows.
    hashes: Sequence[bytes]
    # Where another request is likely to resume.
    landmarks: set[int]
    published: int
    # For each group, the boundary up to which this request's own blocks bear their keys.
    labelled: list[int]
    milestones: int
    passing: tuple[Block, ...] = ()


class PrefixIndex:
    def __init__(self, fine: Entries, coarse: Entries, tokens_a_hash: int) -> None:
        self.groups = (fine, coarse)
        self._snapshots = fine.shelf
        self._tokens_a_hash = tokens_a_hash
        # A snapshot in each such stretch is what remains of a chat whose tail was evicted.
        self._tokens_a_milestone = coarse.tokens_a_block

    def look_up(self, hashes: Sequence[bytes], most: int) -> Hit:
        most = self._last_boundary(hashes, most)
        tables = [self._whole_blocks(kind, hashes, most) for kind in range(len(self.groups))]
        ends = (
            (len(table) + 1) * group.tokens_a_block - STEP
            for table, group in zip(tables, self.groups, strict=True)
        )
        boundaries = range(min(most, *ends), 0, -STEP)
        shared = next((each for each in boundaries if self._block(0, hashes, each)), 0)
        for length in range(shared, 0, -STEP):
            if not (snapshot := self.snapshot(hashes, length)):
                continue
            found = [self._block(kind, hashes, length) for kind in range(len(self.groups))]
            if all(found):
                hit = [
                    [*table[: (length - 1) // group.tokens_a_block], *(last or ())]
                    for table, group, last in zip(tables, self.groups, found, strict=True)
                ]
                return Hit(length, hit, snapshot, shared)
        return MISS._replace(shared=shared)

    def snapshot(self, hashes: Sequence[bytes], boundary: int) -> tuple[Block, ...] | None:
        return self._snapshots.get(self._key(_SNAPSHOT, hashes, boundary))

    def forget(self, hashes: Sequence[bytes], hit: Hit) -> None:
        self._snapshots.drop(self._key(_SNAPSHOT, hashes, hit.length))

    def clear(self) -> None:
        for group in self.groups:
            group.shelf.clear()

    def begin(self, hashes: Sequence[bytes], hit: Hit, *prompt_lengths: int) -> Journey:
        """A retry resumes before a prompt's last token, and a third chat where two have parted."""
        self._snapshots.refresh(hit.snapshot, Worth.TAIL)
        landmarks = {hit.shared, *((length - 1) // STEP * STEP for length in prompt_lengths)}
        labelled = [hit.length - hit.length % group.tokens_a_block for group in self.groups]
        milestones = hit.length // self._tokens_a_milestone
        return Journey(hashes, landmarks - {0}, hit.length, labelled, milestones)

    def advance(self, journey: Journey, tables: Tables, final: int, capture: Capture) -> None:
        """Every row before position `final` is verified, and written by a step already sent."""
        end = self._last_boundary(journey.hashes, final)
        if end <= journey.published:
            return
        for kind, table in enumerate(tables):
            self._label(kind, journey.hashes, table, journey.labelled[kind], end)
            journey.labelled[kind] = end
        for boundary in range(journey.published + STEP, end + STEP, STEP):
            if boundary // self._tokens_a_milestone > journey.milestones:
                if self._keep(journey, boundary, Worth.BODY, capture):
                    journey.milestones = boundary // self._tokens_a_milestone
            elif boundary in journey.landmarks:
                self._keep(journey, boundary, Worth.TAIL, capture)
            elif boundary < end:
                # With no blank block left, it would be the very next to go.
                if self._snapshots.blank_blocks:
                    self._keep(journey, boundary, Worth.SPARE, capture)
            elif newest := self._keep(journey, boundary, Worth.PASSING, capture):
                self._snapshots.pass_over(journey.passing)
                journey.passing = newest
        journey.published = end

    def finish(self, journey: Journey, tables: Tables, capture: Capture) -> None:
        """While the request still holds its blocks. The next turn will resume at its end."""
        if journey.published and self._keep(journey, journey.published, Worth.TAIL, capture):
            journey.landmarks.add(journey.published)
            self._snapshots.pass_over(journey.passing)
        # A request that computed the same tokens may have taken the keys, and lost them since.
        for kind, (table, group) in enumerate(zip(tables, self.groups, strict=True)):
            for start in range(0, journey.published, group.tokens_a_block):
                end = min(start + group.tokens_a_block, journey.published)
                if not self._block(kind, journey.hashes, end):
                    self._label(kind, journey.hashes, table, start, end)

    def shelve(self, journey: Journey) -> None:
        """Once its blocks are free. They are to go from its end back, each with its snapshot."""
        worth = Worth.TAIL
        for boundary in range(journey.published, 0, -STEP):
            if snapshot := self.snapshot(journey.hashes, boundary):
                if self._snapshots.worth(snapshot[0]) is Worth.BODY:
                    worth = Worth.BODY
                    self._snapshots.refresh(snapshot, worth)
                elif boundary in journey.landmarks:
                    self._snapshots.refresh(snapshot, Worth.TAIL)
            for kind, (span, shelf) in enumerate(self.groups):
                if (start := boundary - STEP) % span == 0:
                    end = min(start + span, journey.published)
                    shelf.refresh(self._block(kind, journey.hashes, end) or (), worth)

    def _keep(
        self, journey: Journey, boundary: int, worth: Worth, capture: Capture
    ) -> tuple[Block, ...] | None:
        key = self._key(_SNAPSHOT, journey.hashes, boundary)
        if blocks := self._snapshots.get(key):
            self._snapshots.refresh(blocks, worth)
        elif blocks := capture(boundary, worth >= Worth.TAIL):
            self._snapshots.put((key,), blocks, worth)
        return blocks

    def _label(
        self, kind: int, hashes: Sequence[bytes], table: Sequence[Block], start: int, end: int
    ) -> None:
        span, shelf = self.groups[kind]
        size = self._tokens_a_hash
        while start < end:
            stop = min(end, start - start % span + span)
            ends = hashes[(start + STEP) // size - 1 : stop // size : STEP // size]
            shelf.put([(kind, each) for each in ends], (table[start // span],), Worth.TAIL)
            start = stop

    def _whole_blocks(self, kind: int, hashes: Sequence[bytes], most: int) -> list[Block]:
        span, blocks = self.groups[kind].tokens_a_block, list[Block]()
        for end in range(span, most + 1, span):
            if not (found := self._block(kind, hashes, end)):
                break
            blocks += found
        return blocks

    def _block(self, kind: int, hashes: Sequence[bytes], end: int) -> tuple[Block, ...] | None:
        return self.groups[kind].shelf.get(self._key(kind, hashes, end))

    def _key(self, kind: int, hashes: Sequence[bytes], boundary: int) -> tuple[int, bytes]:
        return kind, hashes[boundary // self._tokens_a_hash - 1]

    def _last_boundary(self, hashes: Sequence[bytes], position: int) -> int:
        return min(position, len(hashes) * self._tokens_a_hash) // STEP * STEP
