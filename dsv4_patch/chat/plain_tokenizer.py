"""Tokenises text without the added vocabulary, so that no text can become a control token."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from operator import is_
from typing import Any

from dsv4_patch.chat.protocol import MARKERS

# The libraries hold the GIL while they copy a batch's texts and ids.
_TEXTS_PER_BATCH = 1024
# fastokens 0.2 takes this character for white space, and so may give other ids beside it.
_MONGOLIAN_VOWEL_SEPARATOR = "\u180e"
_SAMPLE = (*MARKERS, "It's 12345.6°C\r\n\n\t  x_y  =  f(-1);  \n潮汐、ひカ한\u3000e\u0301 ٣²🌊 ")


class PlainTokenizer:
    """Uses fastokens if it is installed, which gives the same ids in far less time."""

    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is the checkpoint's `tokenizers.Tokenizer`."""
        self._reference = type(tokenizer)(tokenizer.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(tokenizer, stage) is not None:
                setattr(self._reference, stage, getattr(tokenizer, stage))
        self._ints = list(range(max(self._reference.get_vocab().values()) + 1))
        self._loaded: Any = None
        # fastokens raises ValueError for a kind of tokenizer that it does not have.
        with suppress(ImportError, ValueError):
            from fastokens import Tokenizer

            self._loaded = Tokenizer.from_json_str(self._reference.to_str())

    @cached_property
    def _fast(self) -> Any:
        """fastokens' tokenizer, if it agrees with the reference.

        It is tried only on first use. Encoding starts its threads, and an engine that is forked
        after that would wait for them for ever.
        """
        if self._loaded is None:
            return None
        expected = (self._reference.encode(text, add_special_tokens=False).ids for text in _SAMPLE)
        agrees = [each.ids for each in self._loaded.encode_batch(_SAMPLE)] == list(expected)
        return self._loaded if agrees else None

    @cached_property
    def _sharing_ints(self) -> type | None:
        """The class of the encodings in which equal ids are one object: fastokens', from 0.3."""
        first, again = self.encode([_SAMPLE[-1]] * 2)
        return type(first) if all(map(is_, first.ids, again.ids)) else None

    @property
    def library(self) -> str:
        return "fastokens" if self._fast else "tokenizers"

    def encode(self, texts: Sequence[str]) -> Iterator[Any]:
        """Yields the library's `Encoding` of each text, which has a length and `ids`."""
        for start in range(0, len(texts), _TEXTS_PER_BATCH):
            batch = texts[start : start + _TEXTS_PER_BATCH]
            is_fast = self._fast and not any(_MONGOLIAN_VOWEL_SEPARATOR in text for text in batch)
            encode = self._fast.encode_batch if is_fast else self._reference.encode_batch_fast
            yield from encode(batch, add_special_tokens=False)

    def ids_of(self, encoding: Any) -> list[int]:
        """Returns ids in which equal ints are one object."""
        ids: list[int] = encoding.ids
        return ids if type(encoding) is self._sharing_ints else [self._ints[each] for each in ids]
