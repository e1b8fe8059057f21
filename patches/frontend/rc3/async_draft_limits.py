"""Allows penalties and grammars when async scheduling and speculative decoding are both on.

In that mode vllm 0.13.0 has only placeholders for the draft tokens, so it rejects both.
`exact-sampling` has the real draft tokens, which penalties need, and `grammar-drafts` gives a
request with a grammar none. If either patch is off, the error says what to do.
"""

from collections.abc import Callable
from copy import copy
from typing import Protocol

from dsv4_patch.models.sampling import EXACT_SAMPLING, NEUTRAL_PENALTIES
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._adapters.front_end import GRAMMAR_FIELDS
from dsv4_patch.patches._adapters.sampling_params import SamplingParams
from dsv4_patch.patches._adapters.serving import InputProcessor
from dsv4_patch.patches._servers import runs_v4, speaks_v4
from dsv4_patch.patches.frontend.rc3._declaration import vllm_0_13_patch
from dsv4_patch.patches.spec_decode.rc3 import grammar_drafts

patch = vllm_0_13_patch(
    "async-draft-limits",
    symptom="with async scheduling and speculative decoding, penalties and grammars are rejected.",
    upstream="vllm 0.18.0 has no such check",
)


class _Params(SamplingParams, Protocol):
    logits_processors: object


@patch.wraps("vllm.v1.engine.input_processor:InputProcessor._validate_supported_sampling_params")
def allow(check: Callable[..., None], processor: InputProcessor, params: _Params) -> None:
    overlay = current_overlay()
    if runs_v4(processor.vllm_config):
        params = copy(params)
        if overlay.fits(overlay.named(EXACT_SAMPLING)):
            for name, neutral in NEUTRAL_PENALTIES.items():
                setattr(params, name, neutral)
        if overlay.fits(grammar_drafts.patch):
            params.structured_outputs = None
    try:
        check(processor, params)
    except ValueError as error:
        if params.logits_processors or not speaks_v4(processor.vllm_config):
            raise
        fields = [name for name, off in NEUTRAL_PENALTIES.items() if getattr(params, name) != off]
        if params.structured_outputs:
            fields.append(GRAMMAR_FIELDS)
        raise ValueError(
            f"{', '.join(fields)}: {error} Leave that out of the request, or start the server "
            "without --async-scheduling or without --speculative-config."
        ) from None
