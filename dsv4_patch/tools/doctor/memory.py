"""Estimates a card's memory, from the config's sizes and vllm-ascend's layout of the KV cache."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any, NamedTuple

from dsv4_patch.cache.rc3.state_ring import RING_ROWS
from dsv4_patch.launch.shell.unknown import Unresolved
from dsv4_patch.tools.doctor.finding import Finding, error, note, warning
from dsv4_patch.tools.doctor.folder import Folder, Format
from dsv4_patch.tools.doctor.server import Server

GIB = 2**30
# Of an A2, or of one die of an A3.
_CARD_GIB = 64
# For activations, graphs and HCCL's buffers. It is an allowance, and was never measured.
_RESERVE = 4 * GIB
_DSPARK_STAGES = 3


class Sharing(NamedTuple):
    tensor: int = 1
    experts: int = 1
    pipeline: int = 1
    draft_layers: int = 0


class Cache(NamedTuple):
    """In bytes."""

    a_request: float
    # What is needed once, for the tokens of the steps that are running.
    overhead: float

    def requests_in(self, memory: float) -> int:
        return max(0, int((memory - self.overhead) // self.a_request))


def weight_bytes(config: Mapping[str, Any], stored: Format, sharing: Sharing) -> float:
    hidden, rank, width = (config[k] for k in ("hidden_size", "q_lora_rank", "head_dim"))
    heads, merged = (
        config["num_attention_heads"] * width,
        config["o_groups"] * config["o_lora_rank"],
    )
    expert = 3 * hidden * config["moe_intermediate_size"]
    split = stored.dense * (rank * heads + expert * config["n_shared_experts"])
    split += 2 * (heads * config["o_lora_rank"] + merged * hidden)
    whole = stored.dense * hidden * (rank + width) + 2 * hidden * config["n_routed_experts"]
    routed = stored.experts * expert * config["n_routed_experts"]
    layer = routed / sharing.experts + split / sharing.tensor + whole
    index_heads, index_width = config["index_n_heads"], config["index_head_dim"]
    indexer = stored.dense * rank * index_heads * index_width + 2 * hidden * index_heads
    compressors = {4: 8 * hidden * (width + index_width) + indexer, 128: 4 * hidden * width}
    ratios = _ratios(config)
    layers = layer * (len(ratios) + sharing.draft_layers) + sum(
        compressors.get(r, 0) for r in ratios
    )
    vocabulary = 2 * 2 * hidden * config["vocab_size"] / sharing.tensor
    return float(layers / sharing.pipeline + vocabulary)


def paged_cache(
    config: Mapping[str, Any], rows: int, tokens: int, in_flight: int, draft_layers: int = 0
) -> Cache:
    """After 0.13.0rc3. Every group takes blocks of one size, whatever it keeps in them."""
    entry, index_entry = _entry_bytes(config)
    block = rows * ceil((len(_ratios(config)) + draft_layers) / 2) * (entry + index_entry)
    # Rows a block and rows kept: two groups of windows, and each ratio's compressor state.
    windows = ((rows, 128), (rows, 128), (rows / 16, 8), (rows / 4, 128))
    kept = sum(ceil(window / each) + 1 for each, window in windows)
    entries = sum(ceil(tokens / ratio / rows) for ratio in (4, 128))
    passing = sum(min(in_flight, tokens) / each for each, _ in windows)
    return Cache((entries + kept) * block, passing * block)


def ring_cache(config: Mapping[str, Any], tokens: int, sequences: int) -> Cache:
    """On 0.13.0rc3, whose windows and fp32 states have a ring for each sequence."""
    entry, index_entry = _entry_bytes(config)
    ratios = _ratios(config)
    fine, coarse = ratios.count(4), ratios.count(128)
    blocks = (
        ceil(tokens / 512) * fine * (entry + index_entry) + ceil(tokens / 16384) * coarse * entry
    )
    width, index_width = config["head_dim"], config["index_head_dim"]
    row = len(ratios) * entry + 16 * fine * (width + index_width) + 8 * coarse * width
    return Cache(128 * blocks, (sequences + 1) * RING_ROWS * row)


def estimate(server: Server, folder: Folder) -> Iterator[Finding]:
    launch, config, soc = server.launch, server.config, server.soc
    if soc and soc.family == "A5" and not server.card_gib:
        yield warning("memory is not estimated for an Ascend 950", "give --card-memory")
        return
    if launch.gaps and "--tensor-parallel-size" not in launch.flags:
        raise Unresolved
    stages = _DSPARK_STAGES if server.draft_method == "dspark" else 1
    sizes = (server.size("tensor"), server.expert_ranks, server.size("pipeline"))
    sharing = Sharing(*sizes, draft_layers=stages if server.drafts else 0)
    weights, card = weight_bytes(config, folder.format, sharing), server.card_gib or _CARD_GIB
    try:
        share = float(launch.get("--gpu-memory-utilization", 0.9))
    except ValueError:
        raise Unresolved from None
    if not 0 < share <= 1:
        yield error(
            f"--gpu-memory-utilization is {share}", "give a share of at most 1, such as 0.9"
        )
        return
    left = launch.number("--kv-cache-memory-bytes", int(card * GIB * share - weights - _RESERVE))
    tokens = _longest_request(server)
    fit = _cache(server, tokens, sharing).requests_in(left * sharing.pipeline)
    yield note(
        f"estimated for each card of {card:g} GiB: {weights / GIB:.1f} GiB of weights and "
        f"{max(left, 0) / GIB:.1f} GiB of KV cache, in which each engine holds {fit:,} "
        f"request{'s' * (fit != 1)} of {tokens:,} tokens"
    )
    if weights > card * GIB * share:
        is_certain = server.card_gib or (soc and soc.is_the_cards)
        cause = f"the weights need about {weights / GIB:.0f} GiB on each card of {card:g} GiB"
        cure = "spread them over more cards, with --tensor-parallel-size or --data-parallel-size"
        yield error(cause, cure, absent=True) if is_certain else warning(cause, cure)
    elif not fit:
        yield warning(
            f"by this estimate no request of {tokens:,} tokens fits, which vllm refuses",
            "lower --max-model-len or --max-num-batched-tokens, or use more cards",
        )


def _longest_request(server: Server) -> int:
    longest: int = server.config["max_position_embeddings"]
    is_automatic = str(server.launch.get("--max-model-len")) in ("auto", "-1")
    return longest if is_automatic else max(1, server.launch.number("--max-model-len", longest))


def _cache(server: Server, tokens: int, sharing: Sharing) -> Cache:
    launch, own_tokens = server.launch, ceil(tokens / server.size("decode-context"))
    if server.is_rc3:
        return ring_cache(server.config, own_tokens, launch.number("--max-num-seqs", 256))
    steps = 2 if launch.get("--async-scheduling", True) else 1
    in_flight = steps * launch.number("--max-num-batched-tokens", 2048)
    return paged_cache(
        server.config, server.block_size, own_tokens, in_flight, sharing.draft_layers
    )


def _ratios(config: Mapping[str, Any]) -> list[int]:
    return list(config["compress_ratios"][: config["num_hidden_layers"]])


def _entry_bytes(config: Mapping[str, Any]) -> tuple[int, int]:
    """On an A2 or A3: bf16 for attention, and int8 with an fp16 scale for the indexer."""
    return 2 * config["head_dim"], config["index_head_dim"] + 2
