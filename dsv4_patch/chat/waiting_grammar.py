"""A grammar that applies to the answer only, and leaves the reasoning before it free."""

from collections.abc import Sequence
from typing import Any, Protocol


class Grammar(Protocol):
    """The methods of vllm's StructuredOutputGrammar. The bitmask is a torch tensor."""

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool: ...

    def validate_tokens(self, tokens: list[int]) -> list[int]: ...

    def rollback(self, num_tokens: int) -> None: ...

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None: ...

    def is_terminated(self) -> bool: ...

    def reset(self) -> None: ...


def last_think_tag(ids: Sequence[int], tags: Sequence[int]) -> int | None:
    return next((token for token in reversed(ids) if token in tags), None)


class WaitingGrammar:
    """Allows any token up to `</think>`, and passes the later ones to the grammar that it wraps."""

    def __init__(self, grammar: Grammar, think_close: int) -> None:
        self._grammar = grammar
        self._think_close = think_close
        # How many tokens were accepted after the tag, or None during the reasoning.
        self._answered: int | None = None

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        reasoning, answer = self._split(tokens)
        if self._think_close in reasoning:
            self._answered = 0
        if self._answered is None or not answer:
            return True
        is_accepted = bool(self._grammar.accept_tokens(request_id, answer))
        if is_accepted:
            self._answered += len(answer)
        return is_accepted

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        reasoning, answer = self._split(tokens)
        return [*reasoning, *(self._grammar.validate_tokens(answer) if answer else ())]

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
