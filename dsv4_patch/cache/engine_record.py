"""What a server's API servers know about one engine: its load, and the prefixes sent to it."""

import mmap
import os
from collections.abc import Iterable, Mapping
from itertools import repeat

# A prefix has one place. Even in short prompts, this many keys stand for 8 million tokens.
_SLOTS = 1 << 16


class EngineRecord:
    """A fixed piece of memory, which all the API servers read and write without a lock.

    A lock would let one stalled process stall the others. Each API server has its own load
    counters, so those are exact. Elsewhere a race can lose one update, which only changes an
    estimate until that slot is next reused.

    A new key overwrites the one in its slot. So old prefixes are forgotten at random, and those
    in use are written again by each request.
    """

    def __init__(self, file: int | None, engine: int, server: int, servers: int) -> None:
        """Maps the engine's part of the shared `file`. Without a file, the memory is private."""
        words = 2 * _SLOTS + 2 * servers + 1
        size = -(-8 * words // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        if file is None:
            memory = memoryview(mmap.mmap(-1, size))
        else:
            # This never shrinks the file. If memory is short it raises, where a write would crash.
            os.posix_fallocate(file, engine * size, size)
            memory = memoryview(mmap.mmap(file, size, offset=engine * size))
        integers = memory.cast("q")
        self._prefix_bytes = memory[: 16 * _SLOTS]
        self._keys, self._users = integers[:_SLOTS], integers[_SLOTS : 2 * _SLOTS]
        self._requests = integers[2 * _SLOTS :][:servers]
        self._backlogs = integers[2 * _SLOTS + servers :][:servers]
        self._average = memory.cast("d")[words - 1 : words]
        self._server = server

    @property
    def requests(self) -> int:
        """The requests in flight, from all API servers."""
        return sum(self._requests)

    @property
    def backlog(self) -> int:
        """The uncached tokens of the requests that have no first token yet."""
        return sum(self._backlogs)

    @property
    def average_requests(self) -> float:
        return self._average[0]

    def add_load(self, requests: int, backlog: int) -> None:
        self._requests[self._server] += requests
        self._backlogs[self._server] += backlog

    def clear_load(self) -> None:
        self._requests[self._server] = self._backlogs[self._server] = 0

    def update_average(self, weight: float) -> None:
        self._average[0] += weight * (self.requests - self._average[0])

    def longest_match(self, lengths: Mapping[int, int], slots: Iterable[int]) -> int:
        """Returns the length of the longest prefix that is here. `slots` are from `slots_of`."""
        return max(map(lengths.get, map(self._keys.__getitem__, slots), repeat(0)), default=0)

    def users(self, key: int) -> int:
        """Returns how many requests in flight begin with this prefix."""
        slot = key % _SLOTS
        return self._users[slot] if self._keys[slot] == key else 0

    def remember(self, keys: Iterable[int], more_users: int) -> None:
        known, users = self._keys, self._users
        for key in keys:
            slot = key % _SLOTS
            if known[slot] != key:
                known[slot], users[slot] = key, 0
            users[slot] += more_users

    def release(self, keys: Iterable[int]) -> None:
        known, users = self._keys, self._users
        for key in keys:
            slot = key % _SLOTS
            if known[slot] == key and (count := users[slot]):
                users[slot] = count - 1

    def forget_prefixes(self) -> None:
        self._prefix_bytes[:] = bytes(len(self._prefix_bytes))


def slots_of(keys: Iterable[int]) -> list[int]:
    return [key % _SLOTS for key in keys]
