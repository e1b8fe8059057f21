"""vllm starts a grammar in the step after the one that ends the reasoning. With drafts, that step
can already hold the answer's first tokens, which the grammar then neither checks nor counts.

Here the grammar runs from the first token, and itself waits for the end of the reasoning.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from dsv4_patch.chat.protocol import THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.waiting_grammar import WaitingGrammar, last_think_tag
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import GRAMMARS, frontend_patch

patch = frontend_patch(
    "grammar-after-thinking",
    symptom="with drafts, a response_format after thinking gives invalid JSON.",
    upstream="https://github.com/vllm-project/vllm/issues/41132",
    delete_when="vllm before 0.30.0 is no longer supported",
    not_needed_with=f"{GRAMMARS}.accept_tokens",
)
patch.assumes(*(f"{GRAMMARS}.{each}" for each in ("grammar_bitmask", "should_advance")))


@patch.wraps(f"{GRAMMARS}._create_grammar")
def wait_for_the_answer(create: Callable[..., Any], manager: Any, request: Any) -> Any:
    grammar = create(manager, request)
    config = manager.vllm_config.structured_outputs_config
    if (
        not speaks_v4(manager.vllm_config)
        or not config.reasoning_parser
        or config.enable_in_reasoning
    ):
        return grammar
    tags = manager.tokenizer.convert_tokens_to_ids([THINK_OPEN, THINK_CLOSE])
    if last_think_tag(request.prompt_token_ids or (), tags) != tags[0] or tags[0] == tags[1]:
        return grammar
    request.structured_output_request.reasoning_ended = True
    return _as_vllms_grammar()(grammar, think_close=tags[1])


@cache
def _as_vllms_grammar() -> Any:
    from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

    return StructuredOutputGrammar.register(WaitingGrammar)
