"""Checks the values in vllm's SamplingParams, whichever endpoint they come from."""

from typing import Any

from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_options

# These options have the same form in a request's body, so `check_options` can check them.
_BODY_FIELDS = ("n", "top_k", "stop", "stop_token_ids", "allowed_token_ids", "bad_words")
# A logit that is scaled by this, and then by the lowest temperature, still fits in 32 bits.
_LARGEST_FLOAT = 1e30
# A worker adds the prompt's length to a token count, and the sum must fit in 32 bits.
_LARGEST_COUNT = 2**30


def check_values(params: Any, vocabulary_size: int, max_model_len: int) -> None:
    """Rejects the values that a worker cannot store or compute with, and those that conflict."""
    fields = Field({name: getattr(params, name) for name in params.__struct_fields__})
    plain = {name: value for name, value in fields.value.items() if name in _BODY_FIELDS}
    check_options(Field(plain), vocabulary_size)
    for name in ("logit_bias", "logprob_token_ids"):
        if not all(0 <= token < vocabulary_size for token in fields[name].value or ()):
            fields[name].refuse(f"must hold token ids from 0 to {vocabulary_size - 1}")
    if not all(abs(bias) <= _LARGEST_FLOAT for bias in (params.logit_bias or {}).values()):
        fields["logit_bias"].refuse(f"must hold numbers no larger than {_LARGEST_FLOAT}")
    ranges = {
        "temperature": (0, _LARGEST_FLOAT),
        "repetition_penalty": (1 / _LARGEST_FLOAT, _LARGEST_FLOAT),
        # Each choice takes the next seed.
        "seed": (-(2**63), 2**63 - params.n),
        "min_tokens": (0, max_model_len),
        "max_tokens": (1, _LARGEST_COUNT),
    }
    for name, (least, most) in ranges.items():
        if fields[name].given and not least <= fields[name].value <= most:
            fields[name].refuse(f"must be from {least} to {most}")
    wants_prompt = fields["prompt_logprobs"].given or fields["prompt_logprob_token_ids"].given
    if wants_prompt and params.skip_reading_prefix_cache is False:
        fields["skip_reading_prefix_cache"].refuse("a cached prompt has no prompt logprobs")
