"""Runs vllm's check of the sampling options early.

vllm runs it as the reply is first read, and a stream is a 200 by then.
"""

import copy
from typing import Any

GRAMMAR_FIELDS = "response_format (or structured_outputs)"


def check_sampling(engine: Any, params: Any) -> None:
    """The check edits what it is given, so it gets a copy."""
    validate = engine.input_processor._validate_params
    trial = copy.copy(params)
    grammar = copy.copy(params.structured_outputs)
    if not hasattr(params, "verify"):
        # vllm 0.13.0, where request-errors names the field.
        trial.structured_outputs = grammar
        validate(trial)
        return
    trial.structured_outputs = None
    validate(trial, ("generate",))
    if grammar:
        from vllm.exceptions import VLLMValidationError

        trial.structured_outputs = grammar
        try:
            validate(trial, ("generate",))
        except Exception as error:
            raise VLLMValidationError(f"{GRAMMAR_FIELDS}: {error}") from None
