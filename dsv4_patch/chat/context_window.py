"""Fits a prompt into the model's context window, with room for a reply."""

from dsv4_patch.chat.conversation import RequestError

# A prompt that is truncated to fit leaves this part of the window for the reply. It must not depend
# on `max_tokens`: a proxy sends 1 to the prefill node, and both nodes need the same prompt.
_REPLY_SHARE = 1 / 8


class TooManyTokens(RequestError):
    """A prompt is longer than a limit. Tokenising has stopped, after `counted` tokens."""

    def __init__(self, counted: int, limit: int) -> None:
        super().__init__("messages", f"hold more than {limit} tokens, the most that are counted")
        self.counted = counted


class Overflow(RequestError):
    """A prompt leaves no room for a reply. It has at least this many tokens."""

    def __init__(self, tokens: int, window: int) -> None:
        problem = f"hold at least {tokens} tokens, which fill the context window of {window}"
        super().__init__("messages", problem)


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
