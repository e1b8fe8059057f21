"""An engine's KV cache in a replay: ours with the shipped index, and a model of stock's."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from math import ceil
from typing import NamedTuple, Protocol, cast

from devkit.bench.routing.traffic import Request
from dsv4_patch.cache.eviction_queue import Block, EvictionQueue
from dsv4_patch.cache.layout import C4_RATIO, C128_RATIO
from dsv4_patch.cache.prefix_index import ALIGNMENT, CompressedGroup, PrefixIndex

# V4-Flash: 22 layers share a block, each with 1,024 bytes of KV and 130 for the indexer in a slot.
_SLOT_BYTES = 22 * 1154
_WINDOW = 128


class Layout(NamedTuple):
    """How releases after 0.13.0rc3 lay out V4-Flash's cache, at one `--block-size`."""

    block_size: int

    @property
    def stock_step(self) -> int:
        return self.block_size * C128_RATIO

    @property
    def snapshot_blocks(self) -> int:
        """Two groups of sliding windows, and C4's compressor state."""
        return 2 * _WINDOW // self.block_size + ceil(C4_RATIO / (self.block_size // 16))

    def blocks_in(self, gib: float) -> int:
        return int(gib * 2**30 / (self.block_size * _SLOT_BYTES))


class Admitted(NamedTuple):
    hit: int
    # Tells the cache that the prompt has been computed, and that the request has ended.
    prefilled: Callable[[], None]
    ended: Callable[[], None]


class Cache(Protocol):
    # Hits come in steps of this many tokens.
    step: int

    def admit(self, request: Request, in_the_pool: int) -> Admitted | None:
        """Returns None if the request must wait for memory. The pool has its first tokens."""


class Segments:
    """Prefixes in whole steps. The least recently used are evicted, each from its end."""

    def __init__(self, step: int, capacity: int) -> None:
        self.step, self.capacity = step, capacity
        self._cached: OrderedDict[int, None] = OrderedDict()

    def look_up(self, request: Request) -> int:
        hashes = request.text.hashes(self.step, request.prompt_length - 1)
        missing = (index for index, each in enumerate(hashes) if each not in self._cached)
        return next(missing, len(hashes)) * self.step

    def keep(self, request: Request, length: int) -> None:
        for each in reversed(request.text.hashes(self.step, length)):
            self._cached[each] = None
            self._cached.move_to_end(each)
        while len(self._cached) > self.capacity:
            self._cached.popitem(last=False)


class StockCache(Segments):
    """As 0.35.0rc1 by default: it has snapshots where a prompt ends, and where prompts fork.

    In stock's favour, those take no memory, and no request ever waits for memory.
    """

    def __init__(self, layout: Layout, gib: float, has_pool: bool) -> None:
        super().__init__(layout.stock_step, layout.blocks_in(gib) // (C128_RATIO // C4_RATIO + 1))
        self._snapshots: set[int] = set()

    def admit(self, request: Request, in_the_pool: int) -> Admitted:
        hashes = request.text.hashes(self.step, request.prompt_length - 1)
        shared = hashes[: self.look_up(request) // self.step]
        steps = next((n for n in range(len(shared), 0, -1) if shared[n - 1] in self._snapshots), 0)

        def prefilled() -> None:
            self.keep(request, request.prompt_length)
            self._snapshots.update(hashes[-1:], shared[-1:])

        return Admitted(
            steps * self.step, prefilled, lambda: self.keep(request, request.text.length - 1)
        )


class _Block:
    __slots__ = ("block_id", "ref_cnt")

    def __init__(self, block_id: int) -> None:
        self.block_id, self.ref_cnt = block_id, 0


class IndexedCache:
    """Does for the shipped index and eviction queue what vllm's scheduler does."""

    step = ALIGNMENT

    def __init__(self, layout: Layout, gib: float, has_pool: bool) -> None:
        self._queue = EvictionQueue(map(_Block, range(layout.blocks_in(gib))))
        self._spans = [layout.block_size * ratio for ratio in (C4_RATIO, C128_RATIO)]
        c4, c128 = (CompressedGroup(span, self._queue) for span in self._spans)
        self._index = PrefixIndex(c4, c128, ALIGNMENT, has_pool)
        self._snapshot_blocks = layout.snapshot_blocks

    def admit(self, request: Request, in_the_pool: int) -> Admitted | None:
        index, length = self._index, request.text.length - 1
        # The index only compares hashes.
        hashes = cast(Sequence[bytes], request.text.hashes(ALIGNMENT, length))
        hit = index.look_up(hashes, request.prompt_length - 1)
        if in_the_pool > hit.length:
            entries = index.look_up_entries(hashes, hit.length)
            hit = entries._replace(shared_length=hit.shared_length)
        # A partly filled block is copied, so it counts as a new one.
        tables = [
            list(table[: hit.length // span])
            for table, span in zip(hit.tables or ((), ()), self._spans, strict=True)
        ]
        needed = [ceil(length / span) - len(t) for t, span in zip(tables, self._spans, strict=True)]
        shared = [block for table in tables for block in table]
        idle = sum(not block.ref_cnt for block in shared)
        if idle + sum(needed) + 2 * self._snapshot_blocks > self._queue.num_free_blocks:
            return None
        for block in shared:
            self._queue.pin(block)
        state = index.begin(hashes, hit, request.prompt_length)
        for table, blocks in zip(tables, needed, strict=True):
            table += self._allocate(blocks)
        window: list[Block] = []

        def take_snapshot(boundary: int, is_important: bool) -> tuple[Block, ...] | None:
            self._free(window)
            # The pool gives the state only where its hit ends.
            window[:] = self._allocate(self._snapshot_blocks) if boundary >= in_the_pool else ()
            return tuple(window) or None

        def publish(length: int) -> None:
            index.publish(state, tables, length, take_snapshot)
            self._free(window)
            window.clear()

        def end() -> None:
            publish(length)
            index.finish(state, tables, take_snapshot)
            for blocks in (*tables, window):
                self._free(reversed(blocks))
            index.order_for_eviction(state)

        return Admitted(hit.length, lambda: publish(request.prompt_length), end)

    def _allocate(self, count: int) -> list[Block]:
        blocks = self._queue.popleft_n(count)
        for block in blocks:
            block.ref_cnt = 1
        return blocks

    def _free(self, blocks: Iterable[Block]) -> None:
        freed = []
        for block in blocks:
            block.ref_cnt -= 1
            if not block.ref_cnt:
                freed.append(block)
        self._queue.append_n(freed)
