"""Words an overflow of the context window in the way that each API's clients recognise.

An agent compacts its conversation and goes on only if it recognises the error. Some look for the
code, and some for the words, from which they also read both numbers. vllm passes an error on only
as text, so an overflow is found by its message.
"""

import re

from dsv4_patch.apis import Json
from dsv4_patch.chat.context_window import overflow_tokens

# Every overflow says this, so that there is one wording.
_COUNT_MAY_BE_LOW = "Counting stops early if a prompt is far too long."
_FROM_VLLM = re.compile(r"This model's maximum context length is \d+ tokens")
# These limits end the reading of a conversation before it is tokenised.
_TOO_LARGE_TO_COUNT = re.compile(
    r"body: must be at most \d+ MiB"
    r"|(?:messages|input)\S*: (?:with the calls before it, )?holds more than [\d,]+ JSON values"
)


def is_overflow(message: str) -> bool:
    """Whether this is the message of an overflow, before or after it is reworded."""
    is_worded = message.startswith("prompt is too long: ") or _FROM_VLLM.match(message)
    return bool(is_worded or overflow_tokens(message) or _TOO_LARGE_TO_COUNT.match(message))


def for_anthropic(message: str, window: int) -> str:
    """Rewords the message of an overflow. Any other message stays as it is."""
    if tokens := overflow_tokens(message):
        # A prompt that fills the window exactly is too long as well.
        most = min(window, tokens - 1)
        return f"prompt is too long: {tokens} tokens > {most} maximum. {_COUNT_MAY_BE_LOW}"
    return f"prompt is too long: {message}" if _TOO_LARGE_TO_COUNT.match(message) else message


def for_openai(message: str, window: int, field: str) -> Json | None:
    """Returns the body of an overflow's error, or None for any other error."""
    limit = f"This model's maximum context length is {window} tokens."
    advice = "Please reduce the length of the messages, to leave room for a reply."
    if tokens := overflow_tokens(message):
        counted = f"However, your messages resulted in {tokens} tokens."
        message = f"{limit} {counted} {advice} {_COUNT_MAY_BE_LOW}"
    elif _TOO_LARGE_TO_COUNT.match(message):
        message = f"{limit} However, your messages are too large to count ({message}). {advice}"
    elif not _FROM_VLLM.match(message):
        return None
    kind = {"type": "invalid_request_error", "code": "context_length_exceeded"}
    return {"error": {"message": message, "param": field, **kind}}
