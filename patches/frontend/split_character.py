"""The detokenizer is seeded with the prompt. If that ends inside a character, `tokenizers` takes
none of it as read, and gives it all with the first new text. A proxy that resumes a reply cuts it
at any token, so it makes such prompts.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.chat.characters import finished_length
from dsv4_patch.chat.protocol import LATEST_REMINDER
from dsv4_patch.patches.frontend._declaration import OWN_V4_TOKENIZER, frontend_patch

patch = frontend_patch(
    "split-character",
    symptom="a reply that is resumed inside a character begins with the whole prompt.",
    upstream="none",
    needed_with=OWN_V4_TOKENIZER,
)

_DETOKENIZER = "vllm.v1.engine.detokenizer:FastIncrementalDetokenizer"
patch.uses(f"{_DETOKENIZER}.__init__", "tokenizer", "request")
patch.uses(f"{_DETOKENIZER}._protected_step")


@patch.wraps(f"{_DETOKENIZER}.__init__", pinned=False)
def seed_with_the_last_character(
    init: Callable[..., None], detokenizer: Any, tokenizer: Any, request: Any
) -> None:
    init(detokenizer, tokenizer, request)
    ids, backend = request.prompt_token_ids or (), detokenizer.tokenizer
    unfinished = ids[finished_length(backend, ids) :]
    # Only V4's tokenizers have that token.
    if unfinished and backend.token_to_id(LATEST_REMINDER) is not None:
        stream_class = type(detokenizer.stream)
        detokenizer.stream = stream_class(skip_special_tokens=detokenizer.skip_special_tokens)
        for token in unfinished:
            detokenizer._protected_step(token)
