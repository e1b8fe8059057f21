"""A prompt keeps control markers apart from text, so that typed text can never become one."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from dsv4_patch.chat.conversation import RequestError
from dsv4_patch.chat.protocol import MARKERS
from dsv4_patch.chat.reply import ReplyContext
from dsv4_patch.chat.token_cache import Ids, TokenCache

# Real text has about four characters a token, so a prompt that fits is seldom counted twice.
_SUSPICIOUS_CHARACTERS_PER_TOKEN = 8
_SLICE_CHARACTERS = 1 << 16
_TOKENS_A_CUT_MAY_ADD = 16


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
    """Each text between two markers is tokenised alone, so its ids are the same in any prompt."""

    def __init__(self, tokenizer: Any, cache: TokenCache | None = None) -> None:
        """`tokenizer` is the checkpoint's `tokenizers.Tokenizer`."""
        self._cache = cache or TokenCache()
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
        texts = [piece for piece in prompt.pieces if not isinstance(piece, Marker)]
        known = self._cache.recall(salt, texts)
        if limit is not None and sum(map(len, texts)) > limit * _SUSPICIOUS_CHARACTERS_PER_TOKEN:
            self._refuse_if_over(texts, known, limit)
        new = [text for text in dict.fromkeys(texts) if text not in known]
        tokenised = dict(zip(new, self._encode(new), strict=True))
        self._cache.remember(salt, tokenised)
        known |= tokenised
        ids: list[int] = []
        for piece in prompt.pieces:
            ids += self._marker_ids[piece] if isinstance(piece, Marker) else known[piece]
        return ids

    def _encode(self, texts: list[str]) -> list[Ids]:
        encodings = self._plain.encode_batch_fast(texts, add_special_tokens=False)
        return [array("I", encoding.ids) for encoding in encodings]

    def _refuse_if_over(self, texts: list[str], known: dict[str, Ids], limit: int) -> None:
        counts = ([len(known[text])] if text in known else self._at_least(text) for text in texts)
        if any(so_far > limit for so_far in accumulate(chain.from_iterable(counts))):
            raise RequestError(
                "messages", f"exceed this model's maximum context length of {limit} tokens"
            )

    def _at_least(self, text: str) -> Iterator[int]:
        for start in range(0, len(text), _SLICE_CHARACTERS):
            (ids,) = self._encode([text[start : start + _SLICE_CHARACTERS]])
            yield len(ids) - (_TOKENS_A_CUT_MAY_ADD if start else 0)
