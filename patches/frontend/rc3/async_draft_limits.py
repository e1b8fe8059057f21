"""Under async scheduling, vllm 0.13.0 has only placeholders for the drafts, and so refuses grammars
and penalties. `exact-sampling` has the drafts that penalties need. Grammars stay refused.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

from dsv4_patch.apis.sampling import EXACT_SAMPLING, NEUTRAL_PENALTIES
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._servers import runs_v4, speaks_v4
from dsv4_patch.patches.frontend.rc3._declaration import vllm_0_13_patch

patch = vllm_0_13_patch(
    "async-draft-limits",
    symptom="with async scheduling and drafts, penalties are refused, and a refusal names neither "
    "the field nor the way out.",
    upstream="vllm 0.18.0 has no such guard",
)


@patch.wraps("vllm.v1.engine.input_processor:InputProcessor._validate_supported_sampling_params")
def name_the_way_out(guard: Callable[..., None], processor: Any, params: Any) -> None:
    overlay = current_overlay()
    if runs_v4(processor.vllm_config) and overlay.fits(overlay.named(EXACT_SAMPLING)):
        params = copy(params)
        for name, neutral in NEUTRAL_PENALTIES.items():
            setattr(params, name, neutral)
    try:
        guard(processor, params)
    except ValueError as error:
        if params.logits_processors or not speaks_v4(processor.vllm_config):
            raise
        fields = [name for name, off in NEUTRAL_PENALTIES.items() if getattr(params, name) != off]
        if params.structured_outputs:
            fields.append("response_format (or structured_outputs)")
        raise ValueError(
            f"{', '.join(fields)}: {error} Leave that out of the request, or start the server "
            "without --async-scheduling or without --speculative-config."
        ) from None
