"""Remembers the ids of texts, so that a chat's next turn tokenises only what is new."""

import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

Ids: TypeAlias = "array[int]"

# About 14 million tokens of English.
DEFAULT_BYTES = 128 << 20
# A key, a place in the table and a place in the order of use.
_ENTRY_BYTES = 200


class TokenCache:
    """The least recently used texts go first. Requests with different salts share nothing, so
    one cannot tell by timing what another has sent.
    """

    def __init__(self, max_bytes: int = DEFAULT_BYTES) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self._entries: OrderedDict[tuple[str | None, str], Ids] = OrderedDict()
        self._mutex = threading.Lock()

    def recall(self, salt: str | None, texts: Iterable[str]) -> dict[str, Ids]:
        found = {}
        with self._mutex:
            for text in texts:
                ids = self._entries.get((salt, text))
                if ids is not None:
                    self._entries.move_to_end((salt, text))
                    found[text] = ids
        return found

    def remember(self, salt: str | None, tokenised: Mapping[str, Ids]) -> None:
        with self._mutex:
            for text, ids in tokenised.items():
                size = _size(salt, text, ids)
                if size > self.max_bytes or (salt, text) in self._entries:
                    continue
                self._entries[salt, text] = ids
                self.bytes += size
                while self.bytes > self.max_bytes:
                    key, evicted = self._entries.popitem(last=False)
                    self.bytes -= _size(*key, evicted)


def _size(salt: str | None, text: str, ids: Ids) -> int:
    # Not getsizeof(text), which grows if a library asks the string for its UTF-8.
    text_bytes = len(text) * (1 if text.isascii() else 8) + sys.getsizeof("")
    return _ENTRY_BYTES + 4 * len(salt or "") + text_bytes + sys.getsizeof(ids)
