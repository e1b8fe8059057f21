"""Finds the longest cached prefix of a request, and decides which snapshots to keep.

A *boundary* is a multiple of 128 tokens. A request can resume at a boundary if two things are
cached:

- The C4 and C128 entries before it. Entries are only ever appended, so one block serves every
  boundary that it has reached.
- A *snapshot* of the sliding window and the compressor state at the boundary. A snapshot serves
  only that boundary, and takes as much memory as the entries of 1,500 tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dsv4_patch.cache.eviction_queue import Block, EvictionQueue, Priority
from dsv4_patch.cache.layout import C128_RATIO

# The distance between boundaries. At a boundary, no compressor is in the middle of an entry.
ALIGNMENT = C128_RATIO

# A key is a kind and a hash. The kind of a block of entries is the position of its group.
_C4, _SNAPSHOT = 0, -1

# A request's block table in the C4 group, and in the C128 group.
BlockTables = Sequence[Sequence[Block]]
# `take_snapshot(boundary, is_important)` returns the blocks that hold the state at a boundary, or
# None if that state is gone. It may also return None to save device work, unless `is_important`.
TakeSnapshot = Callable[[int, bool], tuple[Block, ...] | None]


class CompressedGroup(NamedTuple):
    """The KV cache group of the C4 entries, or of the C128 entries."""

    tokens_per_block: int
    queue: EvictionQueue


class Hit(NamedTuple):
    length: int
    # The last block of a table may be partly filled. The request then needs its own copy of it.
    tables: BlockTables
    snapshot: tuple[Block, ...]
    # The length that the request shares with cached entries, even where there is no snapshot.
    shared_length: int


MISS = Hit(0, (), (), 0)


@dataclass
class RequestState:
    """What the index knows about a request, from its admission until it ends or is preempted."""

    # vllm's chained block hashes, which include the cache salt. The list grows with the reply.
    hashes: Sequence[bytes]
    # The boundaries at which another request is likely to resume.
    resume_points: set[int]
    # Other requests can hit this one's tokens up to this boundary.
    published: int
    # For each group, the boundary up to which this request's own blocks have their keys.
    keyed: list[int]
    # The number of the last period that has its periodic snapshot.
    last_period: int
    latest_snapshot: tuple[Block, ...] = ()


class PrefixIndex:
    """Keeps the keys of cached blocks and snapshots. It allocates nothing and copies nothing.

    For each request, the caller uses `look_up`, `begin`, `publish` as it grows, `finish`, and
    `order_for_eviction` after freeing its blocks.
    """

    def __init__(
        self,
        c4: CompressedGroup,
        c128: CompressedGroup,
        tokens_per_hash: int,
        has_pool: bool = False,
    ) -> None:
        self.groups = (c4, c128)
        self.snapshot_queue = c4.queue
        self._tokens_per_hash = tokens_per_hash
        # Each period has one long-lived snapshot, where a chat resumes after its tail is evicted.
        self._tokens_per_period = c128.tokens_per_block
        # A KV pool has those already. Without them no block is BODY, so whole chats are evicted in
        # LRU order, and the others keep their tails, which the pool does not have.
        self._keeps_periodic = not has_pool

    def look_up(self, hashes: Sequence[bytes], max_length: int) -> Hit:
        """Returns the longest prefix of at most `max_length` tokens that can be resumed."""
        max_length = self._last_boundary(hashes, max_length)
        kinds = range(len(self.groups))
        tables = [self._full_blocks(kind, hashes, max_length) for kind in kinds]
        # A hit may go on into one partly filled block.
        ends = (
            (len(table) + 1) * group.tokens_per_block - ALIGNMENT
            for table, group in zip(tables, self.groups, strict=True)
        )
        boundaries = range(min(max_length, *ends), 0, -ALIGNMENT)
        shared = next((each for each in boundaries if self._block(_C4, hashes, each)), 0)
        for length in range(shared, 0, -ALIGNMENT):
            if not (snapshot := self.snapshot(hashes, length)):
                continue
            last_blocks = [self._block(kind, hashes, length) for kind in kinds]
            if all(last_blocks):
                hit_tables = [
                    [*table[: (length - 1) // group.tokens_per_block], *(last or ())]
                    for table, group, last in zip(tables, self.groups, last_blocks, strict=True)
                ]
                return Hit(length, hit_tables, snapshot, shared)
        return MISS._replace(shared_length=shared)

    def snapshot(self, hashes: Sequence[bytes], boundary: int) -> tuple[Block, ...] | None:
        return self.snapshot_queue.get(self._key(_SNAPSHOT, hashes, boundary))

    def look_up_entries(self, hashes: Sequence[bytes], max_length: int) -> Hit:
        """Returns the longest prefix that is in full blocks. A load must supply its snapshot."""
        max_length = self._last_boundary(hashes, max_length)
        spans = [group.tokens_per_block for group in self.groups]
        tables = [self._full_blocks(kind, hashes, max_length) for kind in range(len(spans))]
        length = min(len(table) * span for table, span in zip(tables, spans, strict=True))
        length -= length % max(spans)
        cut = [table[: length // span] for table, span in zip(tables, spans, strict=True)]
        return Hit(length, cut, (), 0)

    def forget(self, hashes: Sequence[bytes], hit: Hit) -> None:
        """Drops a hit's snapshot, so that the next look-up finds a shorter hit or none."""
        self.snapshot_queue.drop(self._key(_SNAPSHOT, hashes, hit.length))

    def clear(self) -> None:
        for group in self.groups:
            group.queue.clear()

    def begin(self, hashes: Sequence[bytes], hit: Hit, *prompt_lengths: int) -> RequestState:
        """Starts to track an admitted request, and chooses its resume points.

        A retry would resume at the last boundary before the prompt's last token. And where this
        request stops matching a cached one, a third request is likely to stop matching too.
        """
        self.snapshot_queue.refresh(hit.snapshot, Priority.TAIL)
        retries = {(length - 1) // ALIGNMENT * ALIGNMENT for length in prompt_lengths}
        return RequestState(
            hashes,
            resume_points={hit.shared_length, *retries} - {0},
            published=hit.length,
            keyed=[hit.length - hit.length % group.tokens_per_block for group in self.groups],
            last_period=hit.length // self._tokens_per_period,
        )

    def add_resume_point(
        self, request: RequestState, position: int, take_snapshot: TakeSnapshot
    ) -> None:
        """Keeps a snapshot at the last boundary up to `position`, which is not published yet."""
        if boundary := position // ALIGNMENT * ALIGNMENT:
            request.resume_points.add(boundary)
            if boundary == request.published:
                self._keep_snapshot(request, boundary, Priority.TAIL, take_snapshot)

    def publish(
        self, request: RequestState, tables: BlockTables, length: int, take_snapshot: TakeSnapshot
    ) -> None:
        """Lets other requests hit this one's first `length` tokens, and takes snapshots in them.

        Those tokens must be verified, and the steps that compute them must be scheduled already.
        """
        end = self._last_boundary(request.hashes, length)
        if end <= request.published:
            return
        for kind, table in enumerate(tables):
            self._add_keys(kind, request.hashes, table, request.keyed[kind], end)
            request.keyed[kind] = end
        for boundary in range(request.published + ALIGNMENT, end + ALIGNMENT, ALIGNMENT):
            period = boundary // self._tokens_per_period
            if self._keeps_periodic and period > request.last_period:
                if self._keep_snapshot(request, boundary, Priority.BODY, take_snapshot):
                    request.last_period = period
            elif boundary in request.resume_points:
                self._keep_snapshot(request, boundary, Priority.TAIL, take_snapshot)
            elif boundary < end:
                # With no empty block left, a spare snapshot would be evicted at once.
                if self.snapshot_queue.num_empty_blocks:
                    self._keep_snapshot(request, boundary, Priority.SPARE, take_snapshot)
            elif latest := self._keep_snapshot(request, boundary, Priority.LATEST, take_snapshot):
                self.snapshot_queue.demote_latest(request.latest_snapshot)
                request.latest_snapshot = latest
        request.published = end

    def finish(
        self, request: RequestState, tables: BlockTables, take_snapshot: TakeSnapshot
    ) -> None:
        """Keeps a snapshot at the request's end, where the next turn will resume.

        The request must still hold its blocks.
        """
        published = request.published
        if published and self._keep_snapshot(request, published, Priority.TAIL, take_snapshot):
            request.resume_points.add(published)
            self.snapshot_queue.demote_latest(request.latest_snapshot)
        # A request with the same tokens may have taken the keys, and been evicted since.
        for kind, (table, group) in enumerate(zip(tables, self.groups, strict=True)):
            for start in range(0, published, group.tokens_per_block):
                end = min(start + group.tokens_per_block, published)
                if not self._block(kind, request.hashes, end):
                    self._add_keys(kind, request.hashes, table, start, end)

    def order_for_eviction(self, request: RequestState) -> None:
        """Orders a finished request's freed blocks and snapshots for eviction, last block first."""
        snapshots, priority = self.snapshot_queue, Priority.TAIL
        for boundary in range(request.published, 0, -ALIGNMENT):
            if snapshot := self.snapshot(request.hashes, boundary):
                if snapshots.priority(snapshot[0]) is Priority.BODY:
                    priority = Priority.BODY
                    snapshots.refresh(snapshot, priority)
                elif boundary in request.resume_points:
                    snapshots.refresh(snapshot, Priority.TAIL)
            for kind, (tokens_per_block, queue) in enumerate(self.groups):
                if (start := boundary - ALIGNMENT) % tokens_per_block == 0:
                    end = min(start + tokens_per_block, request.published)
                    queue.refresh(self._block(kind, request.hashes, end) or (), priority)

    def _keep_snapshot(
        self, request: RequestState, boundary: int, priority: Priority, take: TakeSnapshot
    ) -> tuple[Block, ...] | None:
        """Refreshes the snapshot at a boundary, or takes it. Returns None if there is none."""
        key = self._key(_SNAPSHOT, request.hashes, boundary)
        if blocks := self.snapshot_queue.get(key):
            self.snapshot_queue.refresh(blocks, priority)
        elif blocks := take(boundary, priority >= Priority.TAIL):
            self.snapshot_queue.put((key,), blocks, priority)
        return blocks

    def _add_keys(
        self, kind: int, hashes: Sequence[bytes], table: Sequence[Block], start: int, end: int
    ) -> None:
        """Gives the table's blocks a key for each boundary after `start`, up to `end`."""
        span, queue = self.groups[kind]
        size = self._tokens_per_hash
        while start < end:
            stop = min(end, start - start % span + span)
            ends = hashes[(start + ALIGNMENT) // size - 1 : stop // size : ALIGNMENT // size]
            queue.put([(kind, each) for each in ends], (table[start // span],), Priority.TAIL)
            start = stop

    def _full_blocks(self, kind: int, hashes: Sequence[bytes], max_length: int) -> list[Block]:
        """Returns the group's cached full blocks, up to the first that is missing."""
        span, blocks = self.groups[kind].tokens_per_block, list[Block]()
        for end in range(span, max_length + 1, span):
            if not (found := self._block(kind, hashes, end)):
                break
            blocks += found
        return blocks

    def _block(self, kind: int, hashes: Sequence[bytes], end: int) -> tuple[Block, ...] | None:
        """Returns the one block that holds the group's entries just before `end`, if any does."""
        return self.groups[kind].queue.get(self._key(kind, hashes, end))

    def _key(self, kind: int, hashes: Sequence[bytes], boundary: int) -> tuple[int, bytes]:
        return kind, hashes[boundary // self._tokens_per_hash - 1]

    def _last_boundary(self, hashes: Sequence[bytes], position: int) -> int:
        return min(position, len(hashes) * self._tokens_per_hash) // ALIGNMENT * ALIGNMENT
