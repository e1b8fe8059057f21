"""A prompt and its token ids. Markers are kept apart from text, so no text can become a marker."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from itertools import pairwise
from typing import Any

from dsv4_patch.chat.context_window import TooManyTokens
from dsv4_patch.chat.plain_tokenizer import PlainTokenizer
from dsv4_patch.chat.protocol import ASSISTANT, MARKERS, USER
from dsv4_patch.chat.reply import ReplyContext
from dsv4_patch.chat.token_cache import Ids, TokenCache

# A quarter more than V4's longest context. Longer lists of ids would stall the event loop.
MAX_PROMPT_TOKENS = 5 << 18
# A prompt with more characters per allowed token is counted in slices first. Real text has about
# four, so a prompt that fits is seldom tokenised twice.
_SUSPICIOUS_CHARACTERS_PER_TOKEN = 8
_SLICE_CHARACTERS = 1 << 16
_MAX_EXTRA_TOKENS_PER_CUT = 16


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
    """Tokenises prompts, and caches the ids of each turn.

    Each text is tokenised alone, so its ids are the same in any prompt.
    """

    def __init__(self, tokenizer: Any, cache: TokenCache | None = None) -> None:
        """`tokenizer` is the checkpoint's `tokenizers.Tokenizer`."""
        self.cache = cache or TokenCache()
        self.plain = PlainTokenizer(tokenizer)
        self._marker_ids: dict[str, list[int]] = {
            marker: tokenizer.encode(marker, add_special_tokens=False).ids for marker in MARKERS
        }

    def token_ids(
        self, prompt: Prompt, limit: int | None = None, salt: str | None = None
    ) -> list[int]:
        """Tokenises a prompt. One that is far over `limit` is rejected before it is all read."""
        limit = limit or MAX_PROMPT_TOKENS
        most = max(limit, MAX_PROMPT_TOKENS)
        turns = dict(_keyed_turns(prompt.pieces, salt))
        known = self.cache.recall(turns)
        missed = {key: _cut_in_blanks(turn) for key, turn in turns.items() if key not in known}
        texts = [piece for turn in missed.values() for piece in turn if type(piece) is not Marker]
        if sum(map(len, prompt.pieces)) > limit * _SUSPICIOUS_CHARACTERS_PER_TOKEN:
            self._refuse_if_over(texts, sum(map(len, known.values())), limit)
        new = dict(zip(missed, self._tokenised(missed.values(), texts, most, limit), strict=True))
        self.cache.remember(new)
        known |= new
        if (count := sum(map(len, known.values()))) > most:
            raise TooManyTokens(count, limit)
        ids: list[int] = []
        for key in turns:
            ids += known[key]
        return ids

    def _tokenised(
        self, turns: Iterable[Sequence[str]], texts: list[str], most: int, limit: int
    ) -> Iterator[Ids]:
        """Yields the ids of each turn. `texts` are all the pieces that are not markers."""
        distinct = list(dict.fromkeys(texts))
        encodings = dict(zip(distinct, self.plain.encode(distinct), strict=True))
        if (count := sum(map(len, map(encodings.__getitem__, texts)))) > most:
            raise TooManyTokens(count, limit)
        of_text = {text: self.plain.ids_of(encoding) for text, encoding in encodings.items()}
        for turn in turns:
            ids: list[int] = []
            for piece in turn:
                ids += self._marker_ids[piece] if type(piece) is Marker else of_text[piece]
            yield tuple(ids)

    def _refuse_if_over(self, texts: Iterable[str], at_least: int, limit: int) -> None:
        """`at_least` is the number of tokens that the prompt has besides these texts."""

        @lru_cache
        def count(text: str) -> int:
            return len(next(self.plain.encode([text])))

        for text in texts:
            for start in range(0, len(text), _SLICE_CHARACTERS):
                if at_least > limit:
                    break
                at_least += count(text[start : start + _SLICE_CHARACTERS])
                at_least -= _MAX_EXTRA_TOKENS_PER_CUT if start else 0
        if at_least > limit:
            raise TooManyTokens(at_least, limit)


def blank_slices(text: str, length: int) -> Iterator[int]:
    """Yields the end of each slice of this length that is all white space, except the last."""
    ends = range(length, len(text), length)
    return (end for end in ends if text[end - length : end].isspace())


def _cut_in_blanks(pieces: Sequence[str]) -> Sequence[str]:
    """Splits long runs of white space. The tokenizer's regex panics on 10 million characters."""
    if max(map(len, pieces), default=0) <= _SLICE_CHARACTERS:
        return pieces
    parts = []
    for piece in pieces:
        start = 0
        for end in blank_slices(piece, _SLICE_CHARACTERS):
            parts.append(piece[start:end])
            start = end
        parts.append(piece[start:] if start else piece)
    return parts


def _keyed_turns(pieces: Sequence[str], salt: str | None) -> Iterator[tuple[bytes, Sequence[str]]]:
    """Yields each turn with its cache key: a hash of the salt and the prompt up to its end."""
    # The sizes say where a text is cut, and which pieces are markers.
    sizes = array("q", [-len(each) if type(each) is Marker else len(each) for each in pieces])
    starts = [at for at, size in enumerate(sizes) if size < 0 and pieces[at] in (USER, ASSISTANT)]
    history = sha256(ascii(salt).encode())
    for start, end in pairwise((0, *starts, len(pieces))):
        history.update(b"\n%d\n%b" % (end - start, sizes[start:end].tobytes()))
        for piece in pieces[start:end]:
            history.update(piece.encode())
        yield history.digest(), pieces[start:end]
