"""Checks on the device that a prefix hit gives what a cold run gives.

Rounding depends on the batch's shape, which a hit changes. So the noise is measured between two
cold runs that differ in the same way: one computes a token in prefill, and the other in decode.
"""

import json
import re
import time
from contextlib import nullcontext
from dataclasses import replace
from math import isfinite
from random import Random
from statistics import fmean
from typing import NamedTuple
from uuid import uuid4

from dsv4_patch.tools.smoke.client import Client, Refused, Unusable, excerpt
from dsv4_patch.tools.smoke.load import TOKENS, under_load

# Inside and on the edge of a block of each kind, at each block size.
_OFFSETS = (384, 512, 4096, 4224, 16384, 16768)
# Tokens after the prefix: more than a decode step, and few enough to attend to the restored window.
_TAILS = (9, 24)
# Tokens after the prefix, in the request that fills the cache.
_FIRST_TAIL = 40
_ALTERNATIVES = 20
_TIMES_THE_NOISE = 3
# In nats, for a device whose cold runs agree exactly.
_LEAST_BOUND = 0.02
# A race need not show every time.
_ROUNDS_UNDER_LOAD = 3

Logprobs = dict[str, float]


class HitComparison(NamedTuple):
    offset: int
    passed: bool
    # None under load, if only the metrics count hits: they then count the load's too.
    hit_tokens: int | None
    # Mean differences between the likeliest tokens' logprobs.
    noise: float
    difference: float
    bound: float
    cold_seconds: float
    cached_seconds: float

    @property
    def has_missed(self) -> bool:
        return self.hit_tokens is not None and self.hit_tokens < self.offset


class _Completion(NamedTuple):
    first_token: int
    logprobs: list[Logprobs]
    seconds: float
    hit_tokens: int | None


def compare_hits(client: Client, *, with_load: bool = False) -> list[HitComparison]:
    """On a quiet server, the requests go where the server sends them, as a user's do."""
    rng, salt = Random(), uuid4().hex
    offsets = [each for each in _OFFSETS if each + _FIRST_TAIL < (client.context_limit or 1 << 20)]
    if not offsets:
        raise Unusable(f"a context of {client.context_limit} tokens is too short for this check")
    prefixes = [rng.choices(TOKENS, k=offset) for offset in offsets]
    # Each tail repeats the text before the boundary, so a model's next token depends on it.
    prompts = [[prefix + prefix[-60 : tail - 60] for tail in _TAILS] for prefix in prefixes]
    if with_load:
        # Requests can race only within one engine.
        client = _on_one_engine(client)
    hit = _complete if with_load else _complete_alone
    rounds = range(_ROUNDS_UNDER_LOAD if with_load else 1)
    with under_load(client, prefixes, salt) if with_load else nullcontext():
        for prefix in prefixes:
            _complete(client, prefix + rng.choices(TOKENS, k=_FIRST_TAIL), salt)
        # These come first, or a cold run could leave the right KV where a broken copy would look.
        cached = [[[hit(client, p, salt) for p in each] for _ in rounds] for each in prompts]
        results = [_compare(client, *each) for each in zip(offsets, prompts, cached, strict=True)]
    bound = max(_LEAST_BOUND, _TIMES_THE_NOISE * fmean(each.noise for each in results))
    return [
        each._replace(bound=bound, passed=not each.has_missed and each.difference <= bound)
        for each in results
    ]


def hits_on_one_engine(client: Client, offset: int) -> bool:
    """Whether a prefix is hit if both of its requests name the same data-parallel engine."""
    client, salt = _on_one_engine(client), uuid4().hex
    prompt = Random().choices(TOKENS, k=offset + _FIRST_TAIL)
    _complete(client, prompt, salt)
    return (_complete_alone(client, prompt, salt).hit_tokens or 0) >= offset


def _on_one_engine(client: Client) -> Client:
    return replace(client, headers=client.headers | {"X-data-parallel-rank": "0"})


def _compare(
    client: Client, offset: int, prompts: list[list[int]], rounds: list[list[_Completion]]
) -> HitComparison:
    """Compares the worst round of hits with cold runs. The caller says whether that passes."""
    noises, cold, seconds = [], [], []
    for prompt in prompts:
        stepped = _complete(client, prompt, uuid4().hex, tokens=2)
        whole = _complete(client, [*prompt, stepped.first_token], uuid4().hex)
        noises.append(_distance(whole.logprobs[0], stepped.logprobs[1]))
        cold.append(stepped.logprobs[0])
        seconds.append(whole.seconds)
    hits = [hit for each in rounds for hit in each]
    differences = (map(_distance, cold, (hit.logprobs[0] for hit in each)) for each in rounds)
    return HitComparison(
        offset=offset,
        passed=False,
        hit_tokens=min(
            (hit.hit_tokens for hit in hits if hit.hit_tokens is not None), default=None
        ),
        noise=fmean(noises),
        difference=max(map(fmean, differences)),
        bound=0,
        cold_seconds=min(seconds),
        cached_seconds=min(hit.seconds for hit in hits),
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
    began = time.perf_counter()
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
    return _Completion(first_token, logprobs, seconds, hit if isinstance(hit, int) else None)


def _complete_alone(client: Client, prompt: list[int], salt: str) -> _Completion:
    """Runs a completion while no other runs, so that the metrics can tell its hit."""
    hits_before = _hits_in_the_metrics(client)
    completion = _complete(client, prompt, salt)
    if completion.hit_tokens is None:
        return completion._replace(hit_tokens=_hits_in_the_metrics(client) - hits_before)
    return completion


def _hits_in_the_metrics(client: Client) -> int:
    """Reads the server's hit count, which replies lack without --enable-prompt-tokens-details."""
    try:
        metrics = client.send("/metrics", None, client.timeout)
    except Refused:
        return 0
    counts = re.findall(r"^vllm:prefix_cache_hits_total\S* (\d[\d.]*(?:e\+\d+)?)$", metrics, re.M)
    return int(sum(map(float, counts)))
