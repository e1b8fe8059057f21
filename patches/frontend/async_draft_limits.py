"""Upstream's guard stays, since under async scheduling the drafts that a grammar or a penalty
would need are placeholders. Only its message changes.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import vllm_0_13_patch

patch = vllm_0_13_patch(
    "async-draft-limits",
    symptom="with async scheduling and drafts, a refusal names neither the field nor the way out.",
    upstream="vllm 0.18.0 has no such guard",
)

_NEUTRAL = {"frequency_penalty": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0}


@patch.wraps("vllm.v1.engine.input_processor:InputProcessor._validate_supported_sampling_params")
def name_the_way_out(guard: Callable[..., None], processor: Any, params: Any) -> None:
    try:
        guard(processor, params)
    except ValueError as error:
        if params.logits_processors or not speaks_v4(processor.vllm_config):
            raise
        fields = [name for name, neutral in _NEUTRAL.items() if getattr(params, name) != neutral]
        if params.structured_outputs:
            fields.append("response_format (or structured_outputs)")
        raise ValueError(
            f"{', '.join(fields)}: {error} Leave that out of the request, or start the server "
            "without --async-scheduling or without --speculative-config."
        ) from None
