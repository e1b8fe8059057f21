"""The part of `request-errors` that only vllm 0.13.0 needs."""

from collections.abc import Callable

from dsv4_patch.patches._adapters.front_end import GRAMMAR_FIELDS
from dsv4_patch.patches._adapters.sampling_params import SamplingParams
from dsv4_patch.patches._adapters.serving import InputProcessor
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import INPUT_PROCESSOR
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
