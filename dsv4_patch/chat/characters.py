"""Handles tokens that end in the middle of a UTF-8 character, which a later token completes."""

from collections.abc import Sequence

from dsv4_patch.chat.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4
# Without this limit, a text that consists of U+FFFD would be searched back to its start.
_MAX_UNFINISHED_TOKENS = 64


def finished_length(tokenizer: Tokenizer, ids: Sequence[int]) -> int:
    """Counts the ids up to the last one that ends on a complete character."""
    end = len(ids)
    while end > max(0, len(ids) - _MAX_UNFINISHED_TOKENS):
        tail = list(ids[max(0, end - _MAX_CHARACTER_BYTES) : end])
        if not tokenizer.decode(tail).endswith("\ufffd"):
            break
        end -= 1
    return end
