"""The free blocks of one pool, what they hold, and the order in which they are reused."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import IntEnum
from math import inf
from typing import Protocol


class Block(Protocol):
    """The fields of vllm's KVCacheBlock that the prefix cache uses."""

    block_id: int
    ref_cnt: int


class Priority(IntEnum):
    """How much it is worth to keep what a block holds."""

    # The block holds nothing that can be looked up.
    EMPTY = 0
    # A snapshot that no request is expected to need.
    SPARE = 1
    # The latest snapshot of a running request. It becomes SPARE when there is a later one.
    LATEST = 2
    # The part of a conversation after its last periodic snapshot.
    TAIL = 3
    # The rest of a conversation.
    BODY = 4


_AGEING_RATES = {Priority.SPARE: inf, Priority.LATEST: 8, Priority.TAIL: 8, Priority.BODY: 1}

# Looking up an enum's member is slow, and the loops below run for every block.
_EMPTY = Priority.EMPTY


class EvictionQueue:
    """Holds a pool's free blocks, maps keys to cached blocks, and decides which block to reuse.

    This class replaces vllm's FreeKVCacheBlockQueue and its map from hashes to blocks. vllm still
    counts references and allocates. There are two reasons to replace them:

    - vllm gives each block one hash. Here a block has a key for each 128 tokens that it holds, and
      a snapshot is one key for several blocks.
    - vllm evicts the least recently used block. If conversations take turns and do not all fit,
      that always evicts the conversation whose turn is next, and no request gets a hit.

    Free blocks are reused in this order:

    1. EMPTY blocks.
    2. SPARE blocks, oldest first.
    3. The block with the greatest weighted age. Its age is the number of blocks handed out since
       it was freed or refreshed. LATEST and TAIL blocks age 8 times as fast as BODY blocks.

    So conversations first lose their tails, which are cheap to compute again, and an abandoned
    conversation still loses its body in the end. Within one priority, blocks leave in the order
    in which they came; `PrefixIndex.order_for_eviction` puts a request's last block first.

    Evicting a block drops all its keys. Any other block that had only those keys becomes EMPTY.
    """

    def __init__(self, free_blocks: Iterable[Block]) -> None:
        self._blocks_by_key: dict[Hashable, tuple[Block, ...]] = {}
        # These two are by block id. An empty block is in neither.
        self._keys: dict[int, set[Hashable]] = {}
        self._priorities: dict[int, Priority] = {}
        # For each priority: its free blocks, oldest first, each with the time when it was queued.
        self._queues: list[OrderedDict[int, tuple[Block, int]]] = [OrderedDict() for _ in Priority]
        # Time is counted in blocks handed out.
        self._now = 0
        self.num_free_blocks = 0
        self.append_n(list(free_blocks))
        self._num_blocks = self.num_free_blocks

    def get(self, key: Hashable) -> tuple[Block, ...] | None:
        return self._blocks_by_key.get(key)

    def priority(self, block: Block) -> Priority:
        return self._priorities.get(block.block_id, _EMPTY)

    @property
    def num_empty_blocks(self) -> int:
        return len(self._queues[_EMPTY])

    @property
    def is_all_free(self) -> bool:
        return self.num_free_blocks == self._num_blocks

    def put(self, keys: Sequence[Hashable], blocks: tuple[Block, ...], priority: Priority) -> None:
        """Maps each key to the blocks. Other blocks that had one of these keys lose it."""
        for key in keys:
            if key in self._blocks_by_key:
                self.drop(key)
            self._blocks_by_key[key] = blocks
        for block in blocks:
            if block.block_id in self._keys:
                self._keys[block.block_id].update(keys)
            else:
                self._keys[block.block_id] = set(keys)
        self.refresh(blocks, priority)

    def drop(self, key: Hashable) -> None:
        """Forgets a key. A block with no key left becomes empty."""
        for block in self._blocks_by_key.pop(key):
            keys = self._keys[block.block_id]
            keys.remove(key)
            if not keys:
                del self._keys[block.block_id]
                self._move(block, _EMPTY)

    def evict(self, block_id: int) -> None:
        """Forgets all that a block holds."""
        for key in list(self._keys.get(block_id, ())):
            self.drop(key)

    def refresh(self, blocks: Iterable[Block], priority: Priority) -> None:
        """Raises the blocks to at least this priority, and resets the age of the free ones."""
        for block in blocks:
            before = self._priorities.get(block.block_id, _EMPTY)
            if not block.ref_cnt:
                self._move(block, max(before, priority))
            elif before < priority:
                self._priorities[block.block_id] = priority

    def demote_latest(self, blocks: Iterable[Block]) -> None:
        """Lowers those of the blocks that are LATEST to SPARE."""
        for block in blocks:
            if self.priority(block) is Priority.LATEST:
                self._move(block, Priority.SPARE)

    def clear(self) -> None:
        for key in list(self._blocks_by_key):
            self.drop(key)

    def pin(self, block: Block) -> None:
        """Takes a reference to a block, so that it is not reused until `unpin`."""
        if not block.ref_cnt:
            self.remove(block)
        block.ref_cnt += 1

    def unpin(self, block: Block) -> None:
        block.ref_cnt -= 1
        if not block.ref_cnt:
            self.append_n([block])

    def _move(self, block: Block, priority: Priority) -> None:
        """Sets a block's priority. A free block also goes to the end of that priority's queue."""
        block_id = block.block_id
        if self._queues[self._priorities.pop(block_id, 0)].pop(block_id, None):
            self._queues[priority][block_id] = (block, self._now)
        if priority:
            self._priorities[block_id] = priority

    def _next_to_evict(self) -> Block:
        greatest = 0.0
        for priority, rate in _AGEING_RATES.items():
            if queue := self._queues[priority]:
                block, since = next(iter(queue.values()))
                if (age := (1 + self._now - since) * rate) > greatest:
                    oldest, greatest = block, age
        return oldest

    # The rest are FreeKVCacheBlockQueue's methods, for vllm's block pool and connectors.

    def popleft_n(self, count: int) -> list[Block]:
        empty = self._queues[_EMPTY]
        while len(empty) < count:
            self.evict(self._next_to_evict().block_id)
        self._now += count
        self.num_free_blocks -= count
        return [empty.popitem(last=False)[1][0] for _ in range(count)]

    def append_n(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            queue = self._queues[self._priorities.get(block.block_id, 0)]
            queue[block.block_id] = (block, self._now)
        self.num_free_blocks += len(blocks)

    # A block's priority decides its place.
    prepend_n = insert_before_cached = append_n

    def popleft(self) -> Block:
        return self.popleft_n(1)[0]

    def append(self, block: Block) -> None:
        self.append_n([block])

    def get_all_free_blocks(self) -> list[Block]:
        """Returns the free blocks by priority, which is only roughly the order of their reuse."""
        return [block for queue in self._queues for block, _ in queue.values()]

    def iter_blocks_after(self, cursor: Block | None) -> Iterator[Block]:
        blocks = self.get_all_free_blocks()
        return iter(blocks if cursor is None else blocks[blocks.index(cursor) + 1 :])

    def remove(self, block: Block) -> None:
        del self._queues[self.priority(block)][block.block_id]
        self.num_free_blocks -= 1

    reset_cached_head = clear
