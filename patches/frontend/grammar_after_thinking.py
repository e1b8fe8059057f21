"""Applies a grammar from the first token after the reasoning, also with speculative decoding.

vllm starts a grammar one step after the step that ends the reasoning. With speculative tokens, that
earlier step can already hold the first tokens of the answer, and the grammar never sees them. With
this patch the grammar runs from the first step, and waits for `</think>` itself.
"""

from collections.abc import Callable
from functools import cache

from dsv4_patch.chat.protocol import THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.waiting_grammar import Grammar, WaitingGrammar, last_think_tag
from dsv4_patch.overlay import Moment
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.overlay.trials import bypass
from dsv4_patch.patches._adapters.grammars import (
    GrammarEngine,
    GrammarManager,
    GrammarRequest,
    waits_for_reasoning,
)
from dsv4_patch.patches._seams import SCHEDULER
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import GRAMMARS, frontend_patch

_FIXED = Evidence(
    "vllm gives the grammar the tokens that follow the reasoning in the same step",
    has(f"{GRAMMARS}.accept_tokens", "grammar.accept_tokens(..., new_token_ids[...:])"),
    has(SCHEDULER, "self.structured_output_manager.accept_tokens(...)"),
)

patch = frontend_patch(
    "grammar-after-thinking",
    symptom="with speculative decoding, a response_format after thinking gives invalid JSON.",
    upstream="https://github.com/vllm-project/vllm/issues/41132",
    delete_when="vllm before 0.30.0 is no longer supported",
    not_needed_if=(_FIXED,),
)
patch.relies_on(f"{GRAMMARS}.grammar_init", "self.executor.submit(self._create_grammar, request)")
# With `reasoning_ended` set, vllm must both mask with the grammar and advance it.
patch.relies_on(f"{GRAMMARS}.should_fill_bitmask", "return (...).reasoning_ended")
patch.relies_on(
    f"{GRAMMARS}.should_advance",
    "if (...).reasoning_ended: return True",
    "(...).reasoning_ended is True",
)


@patch.wraps(f"{GRAMMARS}._create_grammar", pinned=False)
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


@patch.checks_effect(Moment.ENGINE_STARTED)
def other_manager(core: GrammarEngine) -> str | None:
    return bypass(core.structured_output_manager, f"{GRAMMARS}._create_grammar")


@cache
def _register_grammar_class() -> None:
    """Makes our grammar pass vllm's `isinstance` checks."""
    from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

    StructuredOutputGrammar.register(WaitingGrammar)
