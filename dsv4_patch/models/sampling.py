"""Helpers of the exact sampler that need neither vllm nor torch."""

from hashlib import blake2b

EXACT_SAMPLING = "exact-sampling"
NEUTRAL_PENALTIES = {"frequency_penalty": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0}


def has_penalty(params: object) -> bool:
    """Whether vllm's SamplingParams set any penalty."""
    return any(getattr(params, name) != neutral for name, neutral in NEUTRAL_PENALTIES.items())


def seed_at(seed: int, position: int) -> int:
    """Returns the seed for one token of a reply.

    The seed depends only on the position, so batching and speculative decoding cannot change it.
    """
    digest = blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
