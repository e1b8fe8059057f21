"""Fixes the first text of a reply whose prompt ends in the middle of a UTF-8 character.

vllm starts the detokenizer with the prompt's ids. If they end inside a character, `tokenizers`
treats the whole prompt as unread, and returns it with the first new text. A proxy that resumes a
reply makes such prompts, because it can cut the reply at any token.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from dsv4_patch.chat.characters import finished_length
from dsv4_patch.chat.protocol import LATEST_REMINDER
from dsv4_patch.chat.tokenizer import Tokenizer
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.patches._adapters.scheduler import EngineCoreRequest
from dsv4_patch.patches.frontend._declaration import frontend_patch

_MODULE = "vllm.v1.engine.detokenizer"
_DETOKENIZER = f"{_MODULE}:FastIncrementalDetokenizer"
_STARTS_EMPTY = Evidence(
    "vllm starts the detokenizer without the prompt's ids",
    has(f"{_DETOKENIZER}.__init__", "self.stream = DecodeStream(skip_special_tokens=...)"),
)

patch = frontend_patch(
    "split-character",
    symptom="a reply that is resumed in the middle of a character begins with the whole prompt.",
    upstream="none",
    not_needed_if=(_STARTS_EMPTY,),
)
patch.uses(f"{_DETOKENIZER}.__init__", "tokenizer", "request")
patch.relies_on(f"{_MODULE}:IncrementalDetokenizer", "FastIncrementalDetokenizer(...)")
patch.relies_on(f"{_DETOKENIZER}._protected_step", "self.stream.step(self.tokenizer, ...)")


class _Backend(Tokenizer, Protocol):
    def token_to_id(self, token: str) -> int | None: ...


class _Detokenizer(Protocol):
    tokenizer: _Backend
    # The DecodeStream of `tokenizers`, which holds the decoding state of one request.
    stream: Any
    skip_special_tokens: bool

    def _protected_step(self, token: int) -> str | None: ...


class _Request(EngineCoreRequest, Protocol):
    prompt_token_ids: Sequence[int] | None


@patch.wraps(f"{_DETOKENIZER}.__init__", pinned=False)
def start_from_the_split_character(
    init: Callable[..., None], detokenizer: _Detokenizer, tokenizer: object, request: _Request
) -> None:
    init(detokenizer, tokenizer, request)
    ids, backend = request.prompt_token_ids or (), detokenizer.tokenizer
    unfinished = ids[finished_length(backend, ids) :]
    # Only V4's tokenizers have that token, so other models are left alone.
    if unfinished and backend.token_to_id(LATEST_REMINDER) is not None:
        stream_class = type(detokenizer.stream)
        detokenizer.stream = stream_class(skip_special_tokens=detokenizer.skip_special_tokens)
        for token in unfinished:
            detokenizer._protected_step(token)
