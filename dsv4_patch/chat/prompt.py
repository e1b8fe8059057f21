"""A prompt and its token ids. Markers are kept apart from text, so no text can become a marker."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any

from dsv4_patch.chat.context_window import TooManyTokens
from dsv4_patch.chat.protocol import MARKERS
from dsv4_patch.chat.reply import ReplyContext
from dsv4_patch.chat.token_cache import Ids, TokenCache

# A quarter more than V4's longest context. Longer lists of ids would stall the event loop.
MAX_PROMPT_TOKENS = 5 << 18
# A prompt with more characters per allowed token is counted in slices first. Real text has about
# four, so a prompt that fits is seldom tokenised twice.
_SUSPICIOUS_CHARACTERS_PER_TOKEN = 8
_SLICE_CHARACTERS = 1 << 16
_MAX_EXTRA_TOKENS_PER_CUT = 16
_TEXTS_PER_BATCH = 1024


class Marker(str):
    """A piece of a prompt that is one control token."""


@dataclass(frozen=True)
class Prompt:
    pieces: Sequence[str]
    reply: ReplyContext

    @property
    def text(self) -> str:
        """The prompt for display. Tokenising it would turn typed markers into control tokens."""
        return "".join(self.pieces)


class PromptTokenizer:
    """Tokenises prompts. Each text is tokenised alone, so its ids are the same in any prompt."""

    def __init__(self, tokenizer: Any, cache: TokenCache | None = None) -> None:
        """`tokenizer` is the checkpoint's `tokenizers.Tokenizer`."""
        self.cache = cache or TokenCache()
        # Without the added vocabulary, no text can become a control token.
        self._plain = type(tokenizer)(tokenizer.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(tokenizer, stage) is not None:
                setattr(self._plain, stage, getattr(tokenizer, stage))
        self._marker_ids: dict[str, list[int]] = {
            marker: tokenizer.encode(marker, add_special_tokens=False).ids for marker in MARKERS
        }

    def token_ids(
        self, prompt: Prompt, limit: int | None = None, salt: str | None = None
    ) -> list[int]:
        """Tokenises a prompt. One that is far over `limit` is rejected before it is all read."""
        limit = limit or MAX_PROMPT_TOKENS
        most = max(limit, MAX_PROMPT_TOKENS)
        pieces = [part for piece in prompt.pieces for part in _cut_in_blanks(piece)]
        texts = dict(_keyed_texts(pieces, salt))
        cached = self.cache.recall(texts)
        known = {texts[key]: ids for key, ids in cached.items()}
        if sum(map(len, pieces)) > limit * _SUSPICIOUS_CHARACTERS_PER_TOKEN:
            self._refuse_if_over(texts.values(), known, limit)
        new = [text for text in dict.fromkeys(texts.values()) if text not in known]
        for text, encoding in zip(new, self._encode(new), strict=True):
            if len(encoding) > most:
                raise TooManyTokens(len(encoding), limit)
            known[text] = array("I", encoding.ids)
        self.cache.remember({key: known[texts[key]] for key in texts if key not in cached})
        ids: list[int] = []
        for piece in pieces:
            ids += self._marker_ids[piece] if isinstance(piece, Marker) else known[piece]
            if len(ids) > most:
                raise TooManyTokens(len(ids), limit)
        return ids

    def _encode(self, texts: list[str]) -> Iterator[Any]:
        """Tokenises in batches, since the library holds the GIL while it copies texts and ids."""
        for start in range(0, len(texts), _TEXTS_PER_BATCH):
            batch = texts[start : start + _TEXTS_PER_BATCH]
            yield from self._plain.encode_batch_fast(batch, add_special_tokens=False)

    def _refuse_if_over(self, texts: Iterable[str], known: dict[str, Ids], limit: int) -> None:
        @lru_cache
        def count(text: str) -> int:
            return len(known[text] if text in known else next(self._encode([text])))

        at_least = 0
        for text in texts:
            step = len(text) if text in known else _SLICE_CHARACTERS
            for start in range(0, len(text), step):
                at_least += count(text[start : start + step])
                at_least -= _MAX_EXTRA_TOKENS_PER_CUT if start else 0
                if at_least > limit:
                    raise TooManyTokens(at_least, limit)


def blank_slices(text: str, length: int) -> Iterator[int]:
    """Yields the end of each slice of this length that is all white space, except the last."""
    ends = range(length, len(text), length)
    return (end for end in ends if text[end - length : end].isspace())


def _cut_in_blanks(piece: str) -> Iterator[str]:
    """Splits long runs of white space. The tokenizer's regex panics on 10 million characters."""
    start = 0
    for end in blank_slices(piece, _SLICE_CHARACTERS):
        yield piece[start:end]
        start = end
    yield piece[start:] if start else piece


def _keyed_texts(pieces: Iterable[str], salt: str | None) -> Iterator[tuple[bytes, str]]:
    """Yields each text with its cache key: a hash of the salt and the prompt up to its end."""
    history = sha256(ascii(salt).encode())
    for piece in pieces:
        is_marker = isinstance(piece, Marker)
        history.update(f"\n{is_marker} {len(piece)}\n".encode())
        history.update(piece.encode())
        if not is_marker:
            yield history.digest(), piece
