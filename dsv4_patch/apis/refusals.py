"""Sorts requests by their API, and refusals by their cause. No name comes from a client."""

from http import HTTPStatus

from dsv4_patch.apis.overflow import is_overflow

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

CHAT_APIS = tuple(_API_BY_PATH.values())
APIS = (*CHAT_APIS, "other")
CAUSES = ("context_length", "image", *dict.fromkeys(_CAUSE_BY_STATUS.values()), "invalid")


def api_of(path: str) -> str:
    """The path may begin with the server's `--root-path`."""
    return next((api for part, api in _API_BY_PATH.items() if part in path), "other")


def cause_of(status: int, message: str) -> str:
    if status in _CAUSE_BY_STATUS:
        return _CAUSE_BY_STATUS[status]
    if is_overflow(message):
        return "context_length"
    # An error may quote the request, so only the start of its message counts.
    return "image" if message.startswith("Could not process image") else "invalid"
