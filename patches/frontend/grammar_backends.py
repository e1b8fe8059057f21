"""Compiles each request's grammar with the back end that vllm chose for that request.

vllm chooses a back end for each request, and checks the grammar against it. But the engine compiles
every grammar with the back end of the first request. From 0.23.0, vllm-ascend rejects the requests
that need another one, so the first request decides which grammars the server can ever use.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.overlay import Moment
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.overlay.trials import bypass
from dsv4_patch.patches._adapters.grammars import (
    GrammarEngine,
    GrammarManager,
    GrammarRequest,
    forget_first_backend,
    without_backend,
)
from dsv4_patch.patches._adapters.serving import InputProcessor
from dsv4_patch.patches._seams import ENGINE_CORE
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import GRAMMARS, INPUT_PROCESSOR, frontend_patch

_FIXED = Evidence(
    "vllm keeps a grammar back end for each name",
    has(f"{GRAMMARS}.grammar_init", "self._get_backend(...)"),
    has(f"{GRAMMARS}._get_backend", "self.backends.get(...)", "self.backends[...]"),
)

patch = frontend_patch(
    "grammar-backends",
    symptom="a response_format that needs a second grammar back end stops the engine, or is "
    "rejected.",
    upstream="vllm 0.35.0 keeps every back end",
    delete_when="vllm before 0.35.0 is no longer supported",
    not_needed_if=(_FIXED,),
)
# A manager without a back end makes the one that the request names, and compiles with it.
patch.relies_on(f"{GRAMMARS}.grammar_init", "if self.backend is None: ...")
patch.relies_on(f"{GRAMMARS}.grammar_init", "(...)._backend")
patch.relies_on(f"{GRAMMARS}._create_grammar", "self.backend.compile_grammar(...)")
patch.relies_on(ENGINE_CORE, "self.structured_output_manager.grammar_init(...)")
_TOKENIZER = patch.edits_instances("StructuredOutputManager", "tokenizer")

_ASCEND_CHECK = "vllm_ascend.patch.platform.patch_structured_output"
# Our attribute on vllm's manager, which holds a manager for each back end.
_MANAGERS = "_dsv4_managers"


@patch.wraps(f"{INPUT_PROCESSOR}._validate_params", pinned=False)
def accept_any_backend(
    validate: Callable[..., object], processor: InputProcessor, *args: Any, **kwargs: Any
) -> object:
    if speaks_v4(processor.vllm_config):
        forget_first_backend(processor.vllm_config.structured_outputs_config)
    return validate(processor, *args, **kwargs)


@patch.wraps(f"{GRAMMARS}.grammar_init", after=_ASCEND_CHECK, pinned=False)
def compile_with_the_chosen_backend(
    grammar_init: Callable[..., None], manager: GrammarManager, request: GrammarRequest
) -> None:
    if request.structured_output_request and speaks_v4(manager.vllm_config):
        manager = _manager_for(manager, request.sampling_params.structured_outputs._backend)
    grammar_init(manager, request)


@patch.checks_effect(Moment.ENGINE_STARTED)
def other_manager(core: GrammarEngine) -> str | None:
    return bypass(core.structured_output_manager, f"{GRAMMARS}.grammar_init")


def _manager_for(manager: GrammarManager, backend: str) -> GrammarManager:
    """Returns the manager that compiles with this back end: vllm's own, or a copy of it.

    The copies only compile. vllm's manager fills every bitmask, since all have the same layout.
    """
    if _MANAGERS not in vars(manager):
        vars(manager)[_MANAGERS] = {backend: manager}
        _TOKENIZER.replace(manager, _with_true_length(manager.tokenizer))
    managers: dict[str, GrammarManager] = vars(manager)[_MANAGERS]
    if backend not in managers:
        managers[backend] = without_backend(manager)
    return managers[backend]


def _with_true_length(tokenizer: HfTokenizer) -> HfTokenizer:
    """Returns the tokenizer, or a copy whose `len` is the real size of its vocabulary.

    Up to 0.27, vllm counts three of V4's tokens twice. llguidance's bitmasks then do not fit.
    """
    length = len(tokenizer.get_vocab())
    if len(tokenizer) == length:
        return tokenizer
    corrected: HfTokenizer = object.__new__(
        type(type(tokenizer).__name__, (type(tokenizer),), {"__len__": lambda _: length})
    )
    vars(corrected).update(vars(tokenizer))
    return corrected
