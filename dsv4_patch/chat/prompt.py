"""A prompt keeps control markers apart from text, so that typed text can never become one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dsv4_patch.chat.conversation import RequestError
from dsv4_patch.chat.protocol import MARKERS
from dsv4_patch.chat.reply import ReplyContext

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
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is the checkpoint's `tokenizers.Tokenizer`."""
        # Without the added vocabulary, no text can reach a control token.
        self._plain = type(tokenizer)(tokenizer.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(tokenizer, stage) is not None:
                setattr(self._plain, stage, getattr(tokenizer, stage))
        self._marker_ids: dict[str, list[int]] = {
            marker: tokenizer.encode(marker, add_special_tokens=False).ids for marker in MARKERS
        }

    def token_ids(self, prompt: Prompt, limit: int | None = None) -> list[int]:
        """With `limit`, a prompt far longer than that is refused without tokenising all of it."""
        texts = [piece for piece in prompt.pieces if not isinstance(piece, Marker)]
        if limit is not None and sum(map(len, texts)) > limit * _SUSPICIOUS_CHARACTERS_PER_TOKEN:
            self._refuse_if_over(texts, limit)
        encodings = iter(self._encode(texts))
        ids: list[int] = []
        for piece in prompt.pieces:
            ids += self._marker_ids[piece] if isinstance(piece, Marker) else next(encodings).ids
        return ids

    def _encode(self, texts: list[str]) -> Any:
        return self._plain.encode_batch_fast(texts, add_special_tokens=False)

    def _refuse_if_over(self, texts: list[str], limit: int) -> None:
        at_least = 0
        for text in texts:
            for start in range(0, len(text), _SLICE_CHARACTERS):
                (encoding,) = self._encode([text[start : start + _SLICE_CHARACTERS]])
                at_least += len(encoding.ids) - (_TOKENS_A_CUT_MAY_ADD if start else 0)
                if at_least > limit:
                    raise RequestError(
                        "messages", f"exceed this model's maximum context length of {limit} tokens"
                    )
