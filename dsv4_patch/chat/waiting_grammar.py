"""A grammar for the answer, which lets the reasoning before it say anything."""

from collections.abc import Sequence
from typing import Any


def last_think_tag(ids: Sequence[int], tags: Sequence[int]) -> int | None:
    return next((token for token in reversed(ids) if token in tags), None)


class WaitingGrammar:
    """It has the methods of the grammar that it wraps, which are vllm's."""

    def __init__(self, grammar: Any, think_close: int) -> None:
        self._grammar = grammar
        self._think_close = think_close
        # The tokens accepted after the tag, or None while the reasoning lasts.
        self._answered: int | None = None

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        thought, answer = self._split(tokens)
        if self._think_close in thought:
            self._answered = 0
        if self._answered is None or not answer:
            return True
        is_accepted = bool(self._grammar.accept_tokens(request_id, answer))
        self._answered += len(answer) * is_accepted
        return is_accepted

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        thought, answer = self._split(tokens)
        return [*thought, *(self._grammar.validate_tokens(answer) if answer else ())]

    def rollback(self, num_tokens: int) -> None:
        if self._answered is not None:
            if min(num_tokens, self._answered):
                self._grammar.rollback(min(num_tokens, self._answered))
            self._answered = self._answered - num_tokens if num_tokens <= self._answered else None

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        if self._answered is None:
            bitmask[batch_index] = -1
        else:
            self._grammar.fill_bitmask(bitmask, batch_index)

    def is_terminated(self) -> bool:
        return self._answered is not None and bool(self._grammar.is_terminated())

    def reset(self) -> None:
        self._answered = None
        self._grammar.reset()

    def _split(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        if self._answered is not None:
            return [], tokens
        end = tokens.index(self._think_close) + 1 if self._think_close in tokens else len(tokens)
        return tokens[:end], tokens[end:]
