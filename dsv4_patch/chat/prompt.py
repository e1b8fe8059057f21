"""A prompt keeps control markers apart from text, so that typed text can never become one."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any

from dsv4_patch.chat.conversation import RequestError
from dsv4_patch.chat.protocol import MARKERS
from dsv4_patch.chat.reply import ReplyContext
from dsv4_patch.chat.token_cache import Ids, TokenCache

# A quarter more than V4's longest context. Longer lists of ids would stall the event loop.
MAX_PROMPT_TOKENS = 5 << 18
# Real text has about four characters a token, so a prompt that fits is seldom counted twice.
_SUSPICIOUS_CHARACTERS_PER_TOKEN = 8
_SLICE_CHARACTERS = 1 << 16
_TOKENS_A_CUT_MAY_ADD = 16
_TEXTS_PER_BATCH = 1024


class Marker(str):
    """A piece of a prompt that is one control token."""


@dataclass(frozen=True)
class Prompt:
    pieces: Sequence[str]
    reply: ReplyContext

    @property
    def text(self) -> str:
        """For display only: tokenising it would turn markers that a user typed into real ones."""
        return "".join(self.pieces)


class PromptTokenizer:
    """Each piece of text is tokenised alone, so its ids are the same in any prompt."""

    def __init__(self, tokenizer: Any, cache: TokenCache | None = None) -> None:
        """`tokenizer` is the checkpoint's `tokenizers.Tokenizer`."""
        self.cache = cache or TokenCache()
        # Without the added vocabulary, no text can reach a control token.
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
        """With `limit`, a prompt far longer than that is refused without tokenising all of it."""
        limit = limit or MAX_PROMPT_TOKENS
        most = max(limit, MAX_PROMPT_TOKENS)
        pieces = [part for piece in prompt.pieces for part in _cut_in_blanks(piece)]
        texts = dict(_texts_by_history(pieces, salt))
        recalled = self.cache.recall(texts)
        known = {texts[key]: ids for key, ids in recalled.items()}
        if sum(map(len, pieces)) > limit * _SUSPICIOUS_CHARACTERS_PER_TOKEN:
            self._refuse_if_over(texts.values(), known, limit)
        new = [text for text in dict.fromkeys(texts.values()) if text not in known]
        for text, encoding in zip(new, self._encode(new), strict=True):
            if len(encoding) > most:
                raise _too_long(limit)
            known[text] = array("I", encoding.ids)
        self.cache.remember({key: known[texts[key]] for key in texts if key not in recalled})
        ids: list[int] = []
        for piece in pieces:
            ids += self._marker_ids[piece] if isinstance(piece, Marker) else known[piece]
            if len(ids) > most:
                raise _too_long(limit)
        return ids

    def _encode(self, texts: list[str]) -> Iterator[Any]:
        """In batches, since the library holds the GIL while it takes texts and hands back ids."""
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
                at_least -= _TOKENS_A_CUT_MAY_ADD if start else 0
                if at_least > limit:
                    raise _too_long(limit)


def _too_long(limit: int) -> RequestError:
    what = "the" if limit == MAX_PROMPT_TOKENS else "this model's"
    return RequestError("messages", f"exceed {what} maximum context length of {limit} tokens")


def blank_slices(text: str, length: int) -> Iterator[int]:
    """Where each slice of that length ends, if it is all white space and more text follows."""
    ends = range(length, len(text), length)
    return (end for end in ends if text[end - length : end].isspace())


def _cut_in_blanks(piece: str) -> Iterator[str]:
    """The tokenizer's pattern backtracks over a run of white space, and panics after 10 million."""
    start = 0
    for end in blank_slices(piece, _SLICE_CHARACTERS):
        yield piece[start:end]
        start = end
    yield piece[start:] if start else piece


def _texts_by_history(pieces: Iterable[str], salt: str | None) -> Iterator[tuple[bytes, str]]:
    """Each text, under a hash of the salt and of the prompt up to the text's end."""
    history = sha256(ascii(salt).encode())
    for piece in pieces:
        is_marker = isinstance(piece, Marker)
        history.update(f"\n{is_marker} {len(piece)}\n".encode())
        history.update(piece.encode())
        if not is_marker:
            yield history.digest(), piece
