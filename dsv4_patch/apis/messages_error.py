"""Errors in the format of Anthropic's API, whose clients choose what to do by the error's type."""

from dsv4_patch.apis import Json

MESSAGES_PATHS = ("/v1/messages", "/v1/messages/count_tokens")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def messages_error(status: int, message: str) -> Json:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
