"""vllm picks a grammar back end for each request and checks the grammar against that one, but its
engine compiles every grammar with the first request's.
"""

import copy
from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import frontend_patch

patch = frontend_patch(
    "grammar-backends",
    symptom="a response_format that needs the other grammar back end stops the engine.",
    upstream="none",
)

_MANAGER = "vllm.v1.structured_output:StructuredOutputManager"
patch.assumes(f"{_MANAGER}._create_grammar")


@patch.wraps(f"{_MANAGER}.grammar_init")
def compile_with_its_own(grammar_init: Callable[..., None], manager: Any, request: Any) -> None:
    """The back ends share one bitmask layout, so only compiling needs a manager for each."""
    if request.structured_output_request and speaks_v4(manager.vllm_config):
        name = request.sampling_params.structured_outputs._backend
        compilers = vars(manager).setdefault("_compilers", {name: manager})
        if name not in compilers:
            compilers[name] = copy.copy(manager)
            compilers[name].backend = None
        manager = compilers[name]
    grammar_init(manager, request)
