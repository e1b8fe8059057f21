"""Rules about sampling that need no vllm. `params` is its SamplingParams."""

from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import Any

from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_options
from dsv4_patch.overlay.source import Upstream

EXACT_SAMPLING = "exact-sampling"
LOSSLESS_CHECK = "lossless-check"
NEUTRAL_PENALTIES = {"frequency_penalty": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0}

# Those that mean the same in a request's body.
_PLAIN_FIELDS = ("n", "top_k", "stop", "stop_token_ids", "allowed_token_ids", "bad_words")
# A logit that is scaled by this, and then by the lowest temperature, still fits in 32 bits.
_LARGEST_FLOAT = 1e30
# A worker adds a prompt's length to it, in 32 bits.
_LARGEST_COUNT = 2**30
_EXTRA = "--additional-config"
_OFF = ("false", "0", "no", "off")
_LOSSY = "accepts drafts that the model would not have sampled"


def has_penalty(params: Any) -> bool:
    return any(getattr(params, name) != neutral for name, neutral in NEUTRAL_PENALTIES.items())


def seed_at(seed: int, position: int) -> int:
    """The seed for one token of a reply, so that no batching, chunking or draft can shift it."""
    digest = blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def check_values(params: Any, vocabulary_size: int, max_model_len: int) -> None:
    """Refuses the values that a worker cannot hold or compute with, and those that conflict."""
    fields = Field({name: getattr(params, name) for name in params.__struct_fields__})
    plain = {name: value for name, value in fields.value.items() if name in _PLAIN_FIELDS}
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
        "thinking_token_budget": (0, _LARGEST_COUNT),
    }
    for name, (least, most) in ranges.items():
        if fields[name].given and not least <= fields[name].value <= most:
            fields[name].refuse(f"must be from {least} to {most}")
    wants_prompt = fields["prompt_logprobs"].given or fields["prompt_logprob_token_ids"].given
    if wants_prompt and params.skip_reading_prefix_cache is False:
        fields["skip_reading_prefix_cache"].refuse("a cached prompt has no prompt logprobs")


def inexact_settings(
    setting: Callable[[str], Any], drafts: int, upstream: Upstream
) -> Iterator[tuple[str, str]]:
    """Each setting that changes what is sampled, and how to go without it.

    `setting` takes a flag and its keys, joined by dots.
    """
    known = upstream.text("vllm_ascend.ascend_config")

    def is_on(*keys: str) -> bool:
        value = setting(".".join((_EXTRA, *keys)))
        return keys[-1] in known and bool(value) and str(value).lower() not in _OFF

    if is_on("enable_reduce_sample"):
        yield (
            "enable_reduce_sample leaves each rank a part of the logits, so logprobs, grammars and "
            "every option that names a token go wrong",
            f"take it out of {_EXTRA}",
        )
    for name, fewest_drafts in (("enable_block_verify", 3), ("enable_entropy_verify", 1)):
        if drafts >= fewest_drafts and is_on("rejection_sampler_config", name):
            yield f"{name} {_LOSSY}", f"take it out of {_EXTRA}"
    method = setting("--speculative-config.rejection_sample_method")
    if drafts and method in ("synthetic", "fly"):
        yield f"rejection_sample_method {method} {_LOSSY}", "take it out of --speculative-config"
