"""Caches the token ids of turns, so that a chat's next turn tokenises only what is new."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

# Equal ids must be one object, or the size of an entry would be wrong. A prompt is joined from
# such tuples several times faster than from arrays, whose ints would all have to be made again.
Ids = tuple[int, ...]

# About 15 million tokens.
DEFAULT_BYTES = 128 << 20
# The memory that the OrderedDict uses for each entry.
_ENTRY_BYTES = 200


class TokenCache:
    """A thread-safe LRU cache of token ids, limited by its size in bytes.

    A client can detect a hit from the response time. So a key covers the salt and the whole prompt
    up to the end of the turn, like the hash of a block in vllm's prefix cache.
    """

    def __init__(self, max_bytes: int = DEFAULT_BYTES) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        # Gets the tokens that were hit and those that were missed, whenever the cache is used.
        self.on_use: Callable[[int, int], None] = lambda hit, missed: None
        self._entries: OrderedDict[bytes, Ids] = OrderedDict()
        self._mutex = threading.Lock()

    def recall(self, keys: Iterable[bytes]) -> dict[bytes, Ids]:
        found = {}
        with self._mutex:
            for key in keys:
                if key in self._entries:
                    self._entries.move_to_end(key)
                    found[key] = self._entries[key]
            self.on_use(sum(map(len, found.values())), 0)
        return found

    def remember(self, tokenised: Mapping[bytes, Ids]) -> None:
        with self._mutex:
            for key, ids in tokenised.items():
                size = _size(key, ids)
                if size > self.max_bytes or key in self._entries:
                    continue
                self._entries[key] = ids
                self.bytes += size
                while self.bytes > self.max_bytes:
                    self.bytes -= _size(*self._entries.popitem(last=False))
            self.on_use(0, sum(map(len, tokenised.values())))

    def clear(self) -> None:
        with self._mutex:
            self._entries.clear()
            self.bytes = 0
            self.on_use(0, 0)


def _size(key: bytes, ids: Ids) -> int:
    return _ENTRY_BYTES + sys.getsizeof(key) + sys.getsizeof(ids)
