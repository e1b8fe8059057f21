"""Names the prefixes of a prompt, so that a router can tell where it has sent them before."""

from collections.abc import Sequence
from hashlib import blake2b

_LEAST_STEP = 128
# Keys get further apart along the prompt, so that a million tokens have only 160 of them.
_KEYS_PER_DOUBLING = 16
# Hashing a million tokens would hold up the API server for 6 ms. So past this position, only one
# token in `_STRIDE` is read. An edit that adds or removes a token moves the rest, and still shows.
_READ_WHOLE = 16384
_STRIDE = 15


class PrefixKeys:
    """Chained hashes of a sequence's prefixes, which are the same in every process.

    They only choose an engine. Two prefixes with one key cost a cache miss, never a wrong answer.
    """

    def __init__(self, step: int, scope: Sequence[object] = ()) -> None:
        """Keys come at multiples of `step`. Sequences share keys only if their `scope` is equal."""
        # For each key, the length of its prefix. Shortest first.
        self.lengths: dict[int, int] = {}
        self._key = int.from_bytes(blake2b(ascii(list(scope)).encode()).digest()[:7], "little")
        self._end = 0
        self._width = step * -(-_LEAST_STEP // step)
        self._after_the_last_key: list[int] = []

    @property
    def length(self) -> int:
        return self._end + len(self._after_the_last_key)

    def extend(self, tokens: Sequence[int]) -> None:
        if self._after_the_last_key:
            tokens = [*self._after_the_last_key, *tokens]
        start = 0
        while (stop := start + self._width) <= len(tokens):
            stride = 1 if self._end < _READ_WHOLE else _STRIDE
            # Unlike a string's hash, that of a tuple of integers does not depend on the process.
            self._key = hash((self._key, tuple(tokens[start:stop:stride])))
            self._end += self._width
            self.lengths[self._key] = self._end
            if self._end == 2 * _KEYS_PER_DOUBLING * self._width:
                self._width *= 2
            start = stop
        self._after_the_last_key = list(tokens[start:])
