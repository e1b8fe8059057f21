"""Checks that the weights and the KV cache fit on each card."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any

from dsv4_patch.cache.layout import C4_RATIO, C128_RATIO
from dsv4_patch.launch.finding import Finding, error, note
from dsv4_patch.launch.rule import rule, v4_checkpoint
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.tools.doctor.facts import DoctorFacts
from dsv4_patch.tools.doctor.memory import (
    CacheBytes,
    entry_bytes,
    estimate,
    layer_ratios,
    memory_share,
)

_RATIOS = (C4_RATIO, C128_RATIO)


def paged_cache(
    config: Mapping[str, Any], block_size: int, tokens: int, in_flight: int, draft_layers: int = 0
) -> CacheBytes:
    """Every KV cache group takes blocks of the same number of bytes, whatever it keeps in them."""
    layers = len(layer_ratios(config)) + draft_layers
    block_bytes = block_size * ceil(layers / 2) * sum(entry_bytes(config))
    # Tokens per block and tokens kept, for two groups of sliding windows and for the compressor
    # states of C4 and C128.
    windows = ((block_size, 128), (block_size, 128), (block_size / 16, 8), (block_size / 4, 128))
    window_blocks = sum(ceil(kept / per_block) + 1 for per_block, kept in windows)
    compressed_blocks = sum(ceil(tokens / ratio / block_size) for ratio in _RATIOS)
    prefill_blocks = sum(min(in_flight, tokens) / per_block for per_block, _ in windows)
    return CacheBytes(
        (compressed_blocks + window_blocks) * block_bytes, prefill_blocks * block_bytes
    )


@rule(v4_checkpoint, not_needed_with=RC3_MARKER)
def paged_memory(facts: DoctorFacts) -> Iterator[Finding]:
    def cache_for(tokens: int, draft_layers: int) -> CacheBytes:
        steps = 2 if facts.options.get("--async-scheduling", True) else 1
        in_flight = steps * facts.options.number("--max-num-batched-tokens", 2048)
        return paged_cache(facts.config, facts.block_size, tokens, in_flight, draft_layers)

    return estimate(facts, cache_for)


@rule()
def memory_utilization(facts: DoctorFacts) -> Iterator[Finding]:
    if not 0 < (share := memory_share(facts)) <= 1:
        cause = f"--gpu-memory-utilization is {share}"
        yield error(cause, "give a share of at most 1, such as 0.9")


@rule()
def no_checkpoint(facts: DoctorFacts) -> Iterator[Finding]:
    if not facts.config:
        yield note("without the checkpoint, its experts and memory are not checked")
