"""Byte-level tokens may end inside a character, whose text then comes with a later token."""

from collections.abc import Sequence

from dsv4_patch.chat.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4
# Text that is itself made of U+FFFD would otherwise be searched back to its start.
_MAX_UNFINISHED_TOKENS = 64


def finished_length(tokenizer: Tokenizer, ids: Sequence[int]) -> int:
    """How many of these ids an incremental detokenizer has given the text of."""
    end = len(ids)
    while end > max(0, len(ids) - _MAX_UNFINISHED_TOKENS):
        tail = list(ids[max(0, end - _MAX_CHARACTER_BYTES) : end])
        if not tokenizer.decode(tail).endswith("\ufffd"):
            break
        end -= 1
    return end
