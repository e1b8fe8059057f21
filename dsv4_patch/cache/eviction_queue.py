"""A pool's free blocks, what its blocks hold, and which to give up first.

It stands in for vllm's free-block queue, so vllm still counts references and free blocks itself.
Unlike vllm's own index, it lets one block answer to many keys, and one key name several blocks.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from math import inf
from typing import Protocol


class Block(Protocol):
    block_id: int
    ref_cnt: int


class Worth(IntEnum):
    BLANK = 0
    # It is kept only in memory that nothing else wants.
    SPARE = 1
    # The latest state of a running request, until it has a later one.
    PASSING = 2
    # After a conversation's last milestone.
    TAIL = 3
    BODY = 4


# Under plain LRU, chats that take turns and do not all fit evict one another whole. A tail that
# ages faster goes before another chat's body, and a dead chat's body still goes in the end.
_AGEING = {Worth.SPARE: inf, Worth.PASSING: 8, Worth.TAIL: 8, Worth.BODY: 1}

# Looking up an enum's member is slow, and these loops run for every block.
_BLANK = Worth.BLANK


class Shelf:
    def __init__(self, free_blocks: Iterable[Block]) -> None:
        self._entries: dict[Hashable, tuple[Block, ...]] = {}
        # These are by block id, and have no entry for a blank block.
        self._keys: dict[int, set[Hashable]] = {}
        self._worth: dict[int, Worth] = {}
        # For each worth, its free blocks, oldest first, each with the time that it came back.
        self._queues: list[OrderedDict[int, tuple[Block, int]]] = [OrderedDict() for _ in Worth]
        # Time is counted in blocks handed out.
        self._now = 0
        self.num_free_blocks = 0
        self.append_n(list(free_blocks))

    def get(self, key: Hashable) -> tuple[Block, ...] | None:
        return self._entries.get(key)

    def worth(self, block: Block) -> Worth:
        return self._worth.get(block.block_id, _BLANK)

    @property
    def blank_blocks(self) -> int:
        return len(self._queues[Worth.BLANK])

    def put(self, keys: Sequence[Hashable], blocks: tuple[Block, ...], worth: Worth) -> None:
        """Whatever had one of the keys loses it."""
        for key in keys:
            if key in self._entries:
                self.drop(key)
            self._entries[key] = blocks
        for block in blocks:
            if block.block_id in self._keys:
                self._keys[block.block_id].update(keys)
            else:
                self._keys[block.block_id] = set(keys)
        self.refresh(blocks, worth)

    def drop(self, key: Hashable) -> None:
        for block in self._entries.pop(key):
            keys = self._keys[block.block_id]
            keys.remove(key)
            if not keys:
                del self._keys[block.block_id]
                self._move(block, _BLANK)

    def refresh(self, blocks: Iterable[Block], worth: Worth) -> None:
        """They become the last to go, and are worth at least this from now on."""
        for block in blocks:
            before = self._worth.get(block.block_id, _BLANK)
            if not block.ref_cnt:
                self._move(block, max(before, worth))
            elif before < worth:
                self._worth[block.block_id] = worth

    def pass_over(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if self.worth(block) is Worth.PASSING:
                self._move(block, Worth.SPARE)

    def clear(self) -> None:
        for key in list(self._entries):
            self.drop(key)

    def pin(self, block: Block) -> None:
        if not block.ref_cnt:
            self.remove(block)
        block.ref_cnt += 1

    def unpin(self, block: Block) -> None:
        block.ref_cnt -= 1
        if not block.ref_cnt:
            self.append_n([block])

    def _move(self, block: Block, worth: Worth) -> None:
        name = block.block_id
        if self._queues[self._worth.pop(name, 0)].pop(name, None):
            self._queues[worth][name] = (block, self._now)
        if worth:
            self._worth[name] = worth

    def _oldest(self) -> Block:
        greatest = 0.0
        for worth, pace in _AGEING.items():
            if queue := self._queues[worth]:
                block, since = next(iter(queue.values()))
                if (age := (1 + self._now - since) * pace) > greatest:
                    oldest, greatest = block, age
        return oldest

    # The rest is the interface of vllm's queue.

    def popleft_n(self, count: int) -> list[Block]:
        blank = self._queues[_BLANK]
        while len(blank) < count:
            for key in list(self._keys[self._oldest().block_id]):
                self.drop(key)
        self._now += count
        self.num_free_blocks -= count
        return [blank.popitem(last=False)[1][0] for _ in range(count)]

    def append_n(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            self._queues[self._worth.get(block.block_id, 0)][block.block_id] = (block, self._now)
        self.num_free_blocks += len(blocks)

    prepend_n = append_n

    def remove(self, block: Block) -> None:
        del self._queues[self.worth(block)][block.block_id]
        self.num_free_blocks -= 1

    reset_cached_head = clear
