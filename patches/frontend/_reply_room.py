"""Cuts a request's limit on its reply to the room that its prompt leaves.

Agents send the same large `max_tokens` on every turn. Most releases of vllm would refuse a prompt
that fits, because that many tokens do not fit after it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from dsv4_patch.chat.context_window import fitted
from dsv4_patch.patches._adapters.api_requests import ApiRequest, declares, given_fields, truncation

# If a request has several, the first counts.
_REPLY_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


def wants_a_reply(request: ApiRequest) -> bool:
    """Whether the prompt is for the model. That of /tokenize is only counted."""
    return any(declares(request, name) for name in _REPLY_LIMITS)


def make_room(request: ApiRequest, ids: list[int], window: int) -> list[int]:
    """Returns the prompt's ids, truncated if the request asks for that, and cuts the reply."""
    keeps_start = given_fields(request).get("truncation_side") == "right"
    ids = fitted(ids, window, truncation(request), keeps_start)
    if declares(request, "truncate_prompt_tokens"):
        # vllm would refuse a length that leaves less room than `max_tokens`.
        vars(request)["truncate_prompt_tokens"] = None
    cut_reply(request, window - len(ids))
    return ids


def cut_reply(request: ApiRequest, room: int) -> None:
    limits = _reply_limits(request)
    least = vars(request).get("min_tokens") or 0
    # A minimum that is over the request's own maximum stays an error.
    if least <= next(iter(limits.values()), least):
        limits["min_tokens"] = least
    vars(request).update({name: room for name, value in limits.items() if value > room})


@contextmanager
def needing_one_token(request: ApiRequest) -> Iterator[None]:
    """Has vllm accept any prompt that it writes itself, if a reply can begin after it."""
    limits = _reply_limits(request) if truncation(request) is None else {}
    vars(request).update(dict.fromkeys(limits, 1))
    try:
        yield
    finally:
        vars(request).update(limits)


def _reply_limits(request: ApiRequest) -> dict[str, int]:
    given = {name: vars(request).get(name) for name in _REPLY_LIMITS}
    return {name: value for name, value in given.items() if value is not None}
