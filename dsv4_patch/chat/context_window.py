"""Fits a prompt into the model's context window, with room for a reply."""

import re

from dsv4_patch.chat.conversation import RequestError

# A prompt that is truncated to fit leaves this part of the window for the reply. It must not depend
# on `max_tokens`: a proxy sends 1 to the prefill node, and both nodes need the same prompt.
_REPLY_SHARE = 1 / 8
_OVERFLOW = re.compile(r"messages: fill the maximum context length of \d+ with at least (\d+) ")


class TooManyTokens(RequestError):
    """A prompt is longer than a limit. Tokenising has stopped, after `counted` tokens."""

    def __init__(self, counted: int, limit: int) -> None:
        super().__init__("messages", f"hold more than {limit} tokens, the most that are counted")
        self.counted = counted


class Overflow(RequestError):
    """A prompt leaves no room for a reply. It has at least this many tokens."""

    def __init__(self, tokens: int, window: int) -> None:
        problem = f"fill the maximum context length of {window} with at least {tokens} tokens"
        super().__init__("messages", problem)


def overflow_tokens(message: str) -> int | None:
    """Returns the prompt's length if this is the message of an Overflow."""
    found = _OVERFLOW.match(message)
    return int(found[1]) if found else None


def fitted(ids: list[int], window: int, keep: int | None, keeps_start: bool = False) -> list[int]:
    """Returns the ids that the engine gets, or raises Overflow.

    `keep` is how many tokens the request wants kept at most. -1 means as many as fit.
    """
    if keep is None:
        if len(ids) >= window:
            raise Overflow(len(ids), window)
        return ids
    if not 0 < keep < window:
        keep = len(ids) if len(ids) < window else int(window * (1 - _REPLY_SHARE))
    return ids[:keep] if keeps_start else ids[-keep:]
