"""The part of `request-errors` that only vllm 0.13.0 needs."""

import sys
from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._adapters.front_end import GRAMMAR_FIELDS
from dsv4_patch.patches._adapters.sampling_params import SamplingParams
from dsv4_patch.patches._adapters.serving import EngineServing, InputProcessor
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import INPUT_PROCESSOR
from dsv4_patch.patches.frontend.rc3._declaration import SERVING_MODULE
from dsv4_patch.patches.frontend.request_errors import patch


@patch.wraps(f"{INPUT_PROCESSOR}._validate_structured_output", pinned=False, optional=True)
def check_grammar(
    validate: Callable[..., None], processor: InputProcessor, params: SamplingParams
) -> None:
    """Turns any error about a grammar into a 400 that names the field."""
    if not speaks_v4(processor.vllm_config):
        return validate(processor, params)
    # vllm makes an empty grammar for the format `text` and for the Responses API, then rejects it.
    if params.structured_outputs and params.structured_outputs.all_constraints_none():
        params.structured_outputs = None
    try:
        return validate(processor, params)
    except Exception as error:
        raise ValueError(f"{GRAMMAR_FIELDS}: {error}") from None


@patch.wraps(f"{SERVING_MODULE}:OpenAIServing.create_error_response", pinned=False, optional=True)
def without_absent_cause(
    create: Callable[..., object], serving: EngineServing, message: str, *args: Any, **kwargs: Any
) -> object:
    """vllm adds the cause of an error in the prompt to its message, even if the cause is None."""
    _, error, _ = sys.exc_info()
    if error and message == f"{error} None" and speaks_v4(serving.engine_client.vllm_config):
        message = str(error)
    return create(serving, message, *args, **kwargs)
