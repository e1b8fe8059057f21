"""Checks that the weights and 0.13.0rc3's KV cache fit on each card."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any

from dsv4_patch.cache.layout import BLOCK_SIZE, C4_RATIO, C128_RATIO
from dsv4_patch.cache.rc3.state_ring import RING_ROWS
from dsv4_patch.launch.finding import Finding
from dsv4_patch.launch.rule import rule, v4_checkpoint
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.tools.doctor.facts import DoctorFacts
from dsv4_patch.tools.doctor.memory import CacheBytes, entry_bytes, estimate, layer_ratios


def ring_cache(config: Mapping[str, Any], tokens: int, sequences: int) -> CacheBytes:
    """The sliding windows and the fp32 compressor states have a ring buffer for each sequence."""
    entry, index_entry = entry_bytes(config)
    ratios = layer_ratios(config)
    c4_layers, c128_layers = ratios.count(C4_RATIO), ratios.count(C128_RATIO)
    c4_blocks, c128_blocks = (
        ceil(tokens / (ratio * BLOCK_SIZE)) for ratio in (C4_RATIO, C128_RATIO)
    )
    compressed = c4_blocks * c4_layers * (entry + index_entry) + c128_blocks * c128_layers * entry
    head_dim, index_dim = config["head_dim"], config["index_head_dim"]
    states = 16 * c4_layers * (head_dim + index_dim) + 8 * c128_layers * head_dim
    ring = RING_ROWS * (len(ratios) * entry + states)
    return CacheBytes(BLOCK_SIZE * compressed, (sequences + 1) * ring)


@rule(v4_checkpoint, needed_with=RC3_MARKER)
def ring_memory(facts: DoctorFacts) -> Iterator[Finding]:
    def cache_for(tokens: int, draft_layers: int) -> CacheBytes:
        return ring_cache(facts.config, tokens, facts.options.number("--max-num-seqs", 256))

    return estimate(facts, cache_for)
