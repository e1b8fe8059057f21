"""Sorts requests by their API, and refusals by their cause. No name comes from a client."""

import re
from http import HTTPStatus

_API_BY_PATH = {
    "/v1/chat/completions": "chat_completions",
    "/v1/messages": "messages",
    "/v1/responses": "responses",
}
_CAUSE_BY_STATUS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "unauthorized",
    HTTPStatus.FORBIDDEN: "unauthorized",
    HTTPStatus.NOT_FOUND: "not_found",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limited",
}
# An error may quote the request, so only the start of its message counts.
_CAUSE_BY_MESSAGE = {
    "context_length": re.compile(r"[\w :'’]{0,40}(?:maximum context length|prompt is too long)"),
    "image": re.compile("Could not process image"),
}

CHAT_APIS = tuple(_API_BY_PATH.values())
APIS = (*CHAT_APIS, "other")
CAUSES = (*_CAUSE_BY_MESSAGE, *dict.fromkeys(_CAUSE_BY_STATUS.values()), "invalid")


def api_of(path: str) -> str:
    """The path may begin with the server's `--root-path`."""
    return next((api for part, api in _API_BY_PATH.items() if part in path), "other")


def cause_of(status: int, message: str) -> str:
    by_message = (cause for cause, words in _CAUSE_BY_MESSAGE.items() if words.match(message))
    return _CAUSE_BY_STATUS.get(status) or next(by_message, "invalid")
