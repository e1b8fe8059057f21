"""Finds out whether the model wrote a marker as its control token, or in ordinary tokens.

The text is the same in both cases, so this needs the token ids.
"""

import re
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby, islice

from dsv4_patch.chat.protocol import DSML, THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.tokenizer import Tokenizer

# A think tag, or the start of a DSML tag up to the end of its marker.
TAG_MARKER = re.compile(rf"</?(?:think>|｜?{DSML})")
_LONGEST_MARKER_BYTES = len(f"</｜{DSML}".encode())


class Spelling:
    """Collects one reply's token ids, and says how each `TAG_MARKER` in its text was written.

    Markers are matched by their order and not by their position, because a server's text lags
    behind its ids and may lack the end. Ids are decoded once, and only if the text has a marker.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool = True) -> None:
        """`skip_special_tokens` must be the value with which the text was decoded."""
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._unread: list[int] = []
        # The last ids that were read, in which the next marker may have begun.
        self._overlap: list[int] = []
        self._is_plain: deque[bool] = deque()

    def add(self, ids: Iterable[int]) -> None:
        """Adds the next ids. Call this before the parser gets their text."""
        self._unread += ids

    def next_is_plain(self) -> bool:
        """Whether the next marker is in ordinary tokens. False if the ids have no more markers."""
        if not self._is_plain and self._unread:
            self._read()
        return bool(self._is_plain) and self._is_plain.popleft()

    def _read(self) -> None:
        ids, self._unread = self._overlap + self._unread, []
        texts, control_ends, length = [], set(), 0
        for control, run in groupby(ids, self._controls.get):
            for text in [control for _ in run] if control else [self._decode(list(run))]:
                texts.append(text)
                length += len(text)
                if control:
                    control_ends.add(length)
        answered = len(TAG_MARKER.findall(self._decode(self._overlap)))
        known = tuple(self._controls.values())
        for marker in islice(TAG_MARKER.finditer("".join(texts)), answered, None):
            self._is_plain.append(marker[0].endswith(known) and marker.end() not in control_ends)
        # A token that has any text has at least one byte.
        with_text = (each for each in reversed(ids) if self._decode([each]))
        self._overlap = list(islice(with_text, _LONGEST_MARKER_BYTES))[::-1]

    @cached_property
    def _controls(self) -> dict[int, str]:
        """The markers by token id. If the tokenizer has no token for one, its text is enough."""
        controls = {}
        for marker in (THINK_OPEN, THINK_CLOSE, DSML):
            encoded = self._tokenizer.encode(marker, add_special_tokens=False)
            if len(ids := getattr(encoded, "ids", encoded)) == 1:
                controls[ids[0]] = marker
        return controls

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=self._skip_special_tokens))
