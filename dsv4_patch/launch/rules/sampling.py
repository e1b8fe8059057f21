"""Rules that refuse an option which gains speed by changing what the model samples."""

from collections.abc import Iterator

from dsv4_patch.launch.facts import FALSE_WORDS, LaunchFacts
from dsv4_patch.launch.finding import Finding, error
from dsv4_patch.launch.options import ADDITIONAL_CONFIG, SPECULATIVE_CONFIG
from dsv4_patch.launch.rule import rule, v4
from dsv4_patch.launch.traits import Trait

_PATCH = "lossless-check"
_IS_LOSSY = "accepts draft tokens that the model would not have sampled"

_sampling_rule = rule(v4, enforced_by=_PATCH)


@_sampling_rule
def reduce_sample(facts: LaunchFacts) -> Iterator[Finding]:
    if _is_on(facts, "enable_reduce_sample", Trait.REDUCE_SAMPLE):
        cause = (
            "enable_reduce_sample leaves each rank only a part of the logits, so logprobs, "
            "grammars and every option that names a token go wrong"
        )
        yield _refusal(facts, cause, ADDITIONAL_CONFIG)


@_sampling_rule
def block_verify(facts: LaunchFacts) -> Iterator[Finding]:
    is_on = _is_on(facts, "rejection_sampler_config.enable_block_verify", Trait.BLOCK_VERIFY)
    # vllm-ascend ignores the option with fewer tokens.
    if is_on and facts.speculative_tokens >= 3:
        yield _refusal(facts, f"enable_block_verify {_IS_LOSSY}", ADDITIONAL_CONFIG)


@_sampling_rule
def entropy_verify(facts: LaunchFacts) -> Iterator[Finding]:
    is_on = _is_on(facts, "rejection_sampler_config.enable_entropy_verify", Trait.ENTROPY_VERIFY)
    if is_on and facts.is_speculative:
        yield _refusal(facts, f"enable_entropy_verify {_IS_LOSSY}", ADDITIONAL_CONFIG)


@_sampling_rule
def rejection_method(facts: LaunchFacts) -> Iterator[Finding]:
    method = facts.options.get(f"{SPECULATIVE_CONFIG}.rejection_sample_method")
    if method in ("synthetic", "fly") and facts.release.has(Trait.REJECTION_METHODS):
        yield _refusal(facts, f"rejection_sample_method {method} {_IS_LOSSY}", SPECULATIVE_CONFIG)


def _is_on(facts: LaunchFacts, key: str, is_read: Trait) -> bool:
    value = facts.additional(key)
    return bool(value) and str(value).lower() not in FALSE_WORDS and facts.release.has(is_read)


def _refusal(facts: LaunchFacts, cause: str, flag: str) -> Finding:
    skip = facts.overlay.settings.also_skipping([_PATCH])
    return error(cause, f"take it out of {flag}. To start anyway, set {skip}")
