"""Applies a grammar from the first token after the reasoning, also with speculative decoding.

vllm starts a grammar one step after the step that ends the reasoning. With speculative tokens, that
earlier step can already hold the first tokens of the answer, and the grammar never sees them. With
this patch the grammar runs from the first step, and waits for `</think>` itself.
"""

from collections.abc import Callable
from functools import cache

from dsv4_patch.chat.protocol import THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.waiting_grammar import Grammar, WaitingGrammar, last_think_tag
from dsv4_patch.patches._adapters.grammars import (
    GrammarManager,
    GrammarRequest,
    waits_for_reasoning,
)
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import GRAMMARS, frontend_patch

patch = frontend_patch(
    "grammar-after-thinking",
    symptom="with speculative decoding, a response_format after thinking gives invalid JSON.",
    upstream="https://github.com/vllm-project/vllm/issues/41132",
    delete_when="vllm before 0.30.0 is no longer supported",
    not_needed_with=f"{GRAMMARS}.accept_tokens",
)
patch.assumes(f"{GRAMMARS}.grammar_bitmask", f"{GRAMMARS}.should_advance")


@patch.wraps(f"{GRAMMARS}._create_grammar")
def wait_for_the_answer(
    create: Callable[..., Grammar], manager: GrammarManager, request: GrammarRequest
) -> Grammar:
    grammar = create(manager, request)
    config = manager.vllm_config
    if not speaks_v4(config) or not waits_for_reasoning(config.structured_outputs_config):
        return grammar
    opener, closer = manager.tokenizer.convert_tokens_to_ids([THINK_OPEN, THINK_CLOSE])
    is_thinking = last_think_tag(request.prompt_token_ids or (), (opener, closer)) == opener
    # A tokenizer without these tags gives the same id for both.
    if not is_thinking or opener == closer:
        return grammar
    request.structured_output_request.reasoning_ended = True
    _register_grammar_class()
    return WaitingGrammar(grammar, think_close=closer)


@cache
def _register_grammar_class() -> None:
    """Makes our grammar pass vllm's `isinstance` checks."""
    from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

    StructuredOutputGrammar.register(WaitingGrammar)
