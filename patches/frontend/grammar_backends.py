"""vllm picks a grammar back end for each request and checks the grammar against that one, but its
engine compiles every grammar with the first request's. From 0.23.0, vllm-ascend refuses the others
instead, so that one request can lock every later one out of its grammars.
"""

import copy
from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import GRAMMARS, INPUT_PROCESSOR, frontend_patch

patch = frontend_patch(
    "grammar-backends",
    symptom="a response_format that needs the other grammar back end stops the engine, or is "
    "refused.",
    upstream="vllm 0.35.0 keeps every back end",
    delete_when="vllm before 0.35.0 is no longer supported",
    not_needed_with=f"{GRAMMARS}._get_backend",
)

_ASCENDS_GUARD = "vllm_ascend.patch.platform.patch_structured_output"
_FIRST_BACKEND = "_vllm_ascend_structured_output_backend"
patch.assumes(f"{GRAMMARS}.grammar_init", f"{GRAMMARS}._create_grammar")


@patch.wraps(f"{INPUT_PROCESSOR}._validate_params", pinned=False)
def admit_any(validate: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    if speaks_v4(processor.vllm_config):
        vars(processor.vllm_config.structured_outputs_config).pop(_FIRST_BACKEND, None)
    return validate(processor, *args, **kwargs)


@patch.wraps(f"{GRAMMARS}.grammar_init", after=_ASCENDS_GUARD, pinned=False)
def compile_with_its_own(grammar_init: Callable[..., None], manager: Any, request: Any) -> None:
    """The back ends share one bitmask layout, so only compiling needs a manager for each."""
    if request.structured_output_request and speaks_v4(manager.vllm_config):
        name = request.sampling_params.structured_outputs._backend
        if "_compilers" not in vars(manager):
            manager._compilers = {name: manager}
            manager.tokenizer = _with_true_length(manager.tokenizer)
        compilers = manager._compilers
        if name not in compilers:
            compilers[name] = copy.copy(manager)
            compilers[name].backend = None
            vars(compilers[name]).pop(_FIRST_BACKEND, None)
        manager = compilers[name]
    grammar_init(manager, request)


def _with_true_length(tokenizer: Any) -> Any:
    """Up to 0.27, vllm counts three of V4's tokens twice, so llguidance's masks do not fit."""
    length = len(tokenizer.get_vocab())
    if len(tokenizer) == length:
        return tokenizer
    counted: Any = object.__new__(
        type(type(tokenizer).__name__, (type(tokenizer),), {"__len__": lambda _: length})
    )
    vars(counted).update(vars(tokenizer))
    return counted
