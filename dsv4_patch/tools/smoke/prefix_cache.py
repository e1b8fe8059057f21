"""Checks on the device that a prefix hit gives what a cold run gives.

Rounding depends on the batch's shape, which a hit changes. So the noise is measured between two
cold runs that differ in the same way: one computes a token in prefill, and the other in decode.
"""

import json
import re
import time
from math import isfinite
from random import Random
from statistics import fmean
from typing import NamedTuple
from uuid import uuid4

from dsv4_patch.tools.smoke.client import Client, Refused, Unusable, excerpt

# Inside and on the edge of a block of each kind, at each block size.
_OFFSETS = (384, 512, 4096, 4224, 16384, 16768)
# Tokens after the prefix: more than a decode step, and few enough to attend to the restored window.
_TAILS = (9, 24)
# Tokens after the prefix, in the request that fills the cache.
_FIRST_TAIL = 40
# Ordinary tokens in V4's vocabulary, and in the tests' tiny one.
_TOKENS = range(3, 500)
_ALTERNATIVES = 20
_TIMES_THE_NOISE = 3
# In nats, for a device whose cold runs agree exactly.
_LEAST_BOUND = 0.02

Logprobs = dict[str, float]


class HitComparison(NamedTuple):
    offset: int
    passed: bool
    hit_tokens: int
    # Mean differences between the likeliest tokens' logprobs.
    noise: float
    difference: float
    bound: float
    cold_seconds: float
    cached_seconds: float


class _Completion(NamedTuple):
    first_token: int
    logprobs: list[Logprobs]
    seconds: float
    hit_tokens: int


def compare_hits(client: Client) -> list[HitComparison]:
    rng, salt = Random(), uuid4().hex
    # Each data-parallel engine has a cache of its own.
    client.headers["X-data-parallel-rank"] = "0"
    offsets = [each for each in _OFFSETS if each + _FIRST_TAIL < (client.context_limit or 1 << 20)]
    if not offsets:
        raise Unusable(f"a context of {client.context_limit} tokens is too short for this check")
    prefixes = [rng.choices(_TOKENS, k=offset) for offset in offsets]
    for prefix in prefixes:
        _complete(client, prefix + rng.choices(_TOKENS, k=_FIRST_TAIL), salt)
    # Each tail repeats the text before the boundary, so a model's next token depends on it.
    prompts = [[prefix + prefix[-60 : tail - 60] for tail in _TAILS] for prefix in prefixes]
    # These come first, or a cold run could leave the right KV where a broken copy would look.
    cached = [[_complete(client, prompt, salt) for prompt in each] for each in prompts]
    results = [_compare(client, *each) for each in zip(offsets, prompts, cached, strict=True)]
    bound = max(_LEAST_BOUND, _TIMES_THE_NOISE * fmean(each.noise for each in results))
    return [
        each._replace(bound=bound, passed=each.passed and each.difference <= bound)
        for each in results
    ]


def _compare(
    client: Client, offset: int, prompts: list[list[int]], cached: list[_Completion]
) -> HitComparison:
    """Compares hits with cold runs at one offset. The caller applies the bound afterwards."""
    noises, differences, seconds = [], [], []
    for prompt, hit in zip(prompts, cached, strict=True):
        stepped = _complete(client, prompt, uuid4().hex, tokens=2)
        whole = _complete(client, [*prompt, stepped.first_token], uuid4().hex)
        noises.append(_distance(whole.logprobs[0], stepped.logprobs[1]))
        differences.append(_distance(stepped.logprobs[0], hit.logprobs[0]))
        seconds.append(whole.seconds)
    hit_tokens = min(each.hit_tokens for each in cached)
    return HitComparison(
        offset=offset,
        passed=hit_tokens >= offset,
        hit_tokens=hit_tokens,
        noise=fmean(noises),
        difference=fmean(differences),
        bound=0,
        cold_seconds=min(seconds),
        cached_seconds=min(each.seconds for each in cached),
    )


def _distance(logprobs: Logprobs, others: Logprobs) -> float:
    # A token that one list lacks is at most as likely as that list's last.
    least = min(others.values())
    return fmean(abs(each - others.get(token, least)) for token, each in logprobs.items())


def _complete(client: Client, prompt: list[int], salt: str, tokens: int = 1) -> _Completion:
    """Runs a completion. A new salt makes it cold, without emptying the server's cache."""
    body = {"model": client.model, "prompt": prompt, "cache_salt": salt, "max_tokens": tokens}
    body |= {"temperature": 0, "ignore_eos": True}
    body |= {"logprobs": _ALTERNATIVES, "return_tokens_as_token_ids": True}
    hits_before, began = _hits_in_the_metrics(client), time.perf_counter()
    text = client.send("/v1/completions", body, client.timeout)
    seconds = time.perf_counter() - began
    try:
        reply = json.loads(text)
        given = reply["choices"][0]["logprobs"]
        first_token = int(given["tokens"][0].removeprefix("token_id:"))
        logprobs = [given["top_logprobs"][index] for index in range(tokens)]
        if not all(isfinite(fmean(each.values())) for each in logprobs):
            raise Refused(f"the logprobs are not numbers: {excerpt(logprobs)}")
        hit = ((reply.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Refused(f"not a completion with logprobs: {excerpt(text)}") from None
    if not isinstance(hit, int):
        hit = _hits_in_the_metrics(client) - hits_before
    return _Completion(first_token, logprobs, seconds, hit)


def _hits_in_the_metrics(client: Client) -> int:
    """Reads the server's hit count, which replies lack without --enable-prompt-tokens-details."""
    try:
        metrics = client.send("/metrics", None, client.timeout)
    except Refused:
        return 0
    counts = re.findall(r"^vllm:prefix_cache_hits_total\S* (\d[\d.]*(?:e\+\d+)?)$", metrics, re.M)
    return int(sum(map(float, counts)))
