"""Estimates a card's memory, from the config's sizes and vllm-ascend's layout of the KV cache."""

from collections.abc import Callable, Iterator, Mapping
from math import ceil
from typing import Any, NamedTuple

from dsv4_patch.checkpoint.config import SIZE_KEYS
from dsv4_patch.checkpoint.drafter import DSPARK_STAGES
from dsv4_patch.checkpoint.number_format import NumberFormat
from dsv4_patch.launch.finding import Finding, error, note, warning
from dsv4_patch.launch.options import Unresolved
from dsv4_patch.tools.doctor.facts import DoctorFacts
from dsv4_patch.tools.doctor.wording import counted

GIB = 2**30
# The memory of an A2, or of one die of an A3.
_CARD_GIB = 64
# An allowance for activations, graphs and HCCL's buffers. It was never measured.
_RESERVE = 4 * GIB


class Sharding(NamedTuple):
    """How many ranks share each part of the model, and how many layers the drafter adds."""

    tensor: int = 1
    experts: int = 1
    pipeline: int = 1
    draft_layers: int = 0


class CacheBytes(NamedTuple):
    per_request: float
    # What is needed once, for the tokens of the steps that are running.
    overhead: float

    def requests_in(self, memory: float) -> int:
        return max(0, int((memory - self.overhead) // max(self.per_request, 1)))


def weight_bytes(config: Mapping[str, Any], stored: NumberFormat, sharding: Sharding) -> float:
    """The bytes of weights on each rank. Whatever is not quantised takes two bytes."""
    hidden, q_rank, head_dim = (config[k] for k in ("hidden_size", "q_lora_rank", "head_dim"))
    dense = stored.dense_bytes
    all_heads = config["num_attention_heads"] * head_dim
    all_groups = config["o_groups"] * config["o_lora_rank"]
    expert = 3 * hidden * config["moe_intermediate_size"]
    split = dense * (q_rank * all_heads + expert * config["n_shared_experts"])
    split += 2 * (all_heads * config["o_lora_rank"] + all_groups * hidden)
    replicated = dense * hidden * (q_rank + head_dim) + 2 * hidden * config["n_routed_experts"]
    routed = stored.expert_bytes * expert * config["n_routed_experts"]
    layer = routed / sharding.experts + split / sharding.tensor + replicated
    index_heads, index_dim = config["index_n_heads"], config["index_head_dim"]
    indexer = dense * q_rank * index_heads * index_dim + 2 * hidden * index_heads
    compressors = {4: 8 * hidden * (head_dim + index_dim) + indexer, 128: 4 * hidden * head_dim}
    ratios = layer_ratios(config)
    layers = layer * (len(ratios) + sharding.draft_layers)
    layers += sum(compressors.get(ratio, 0) for ratio in ratios)
    embedding_and_head = 2 * 2 * hidden * config["vocab_size"] / sharding.tensor
    return float(layers / sharding.pipeline + embedding_and_head)


def layer_ratios(config: Mapping[str, Any]) -> list[int]:
    """The compression ratio of each layer of the target model."""
    return list(config["compress_ratios"][: config["num_hidden_layers"]])


def entry_bytes(config: Mapping[str, Any]) -> tuple[int, int]:
    """The size of a KV cache entry (bf16), and of an indexer's (int8 with an fp16 scale)."""
    return 2 * config["head_dim"], config["index_head_dim"] + 2


def estimate(facts: DoctorFacts, cache_for: Callable[[int, int], CacheBytes]) -> Iterator[Finding]:
    """Reports whether the weights and the KV cache fit on a card.

    `cache_for` takes the tokens of a request on one rank, and the drafter's layers.
    """
    options, config = facts.options, facts.config
    if facts.card == "A5" and not facts.card_gib:
        yield warning("memory is not estimated for an Ascend 950", "give --card-memory")
        return
    if missing := [key for key in (*SIZE_KEYS, "compress_ratios") if key not in config]:
        cause = f"memory is not estimated, as config.json has no usable {', '.join(missing)}"
        yield warning(cause, "compare it with the published one")
        return
    if options.gaps and not options.is_given("--tensor-parallel-size"):
        return
    if not 0 < (share := memory_share(facts)) <= 1:
        return
    sharding = _sharding(facts)
    weights = weight_bytes(config, facts.checkpoint.number_format, sharding)
    card = facts.card_gib or _CARD_GIB
    usable = card * GIB * share
    if weights > usable:
        is_certain = facts.card_gib or (facts.found_card and facts.found_card.is_certain)
        cause = f"the weights need about {weights / GIB:.0f} GiB on each card of {card:g} GiB"
        fix = "spread them over more cards, with --tensor-parallel-size or --data-parallel-size"
        yield error(cause, fix, absent=True) if is_certain else warning(cause, fix)
    left = options.number("--kv-cache-memory-bytes", int(usable - weights - _RESERVE))
    tokens = _longest_request(facts)
    cache = cache_for(ceil(tokens / facts.parallel_size("decode-context")), sharding.draft_layers)
    requests = cache.requests_in(left * sharding.pipeline)
    yield note(
        f"estimated for each card of {card:g} GiB: {weights / GIB:.1f} GiB of weights and "
        f"{max(left, 0) / GIB:.1f} GiB of KV cache, in which each engine holds "
        f"{counted(requests, 'request')} of {tokens:,} tokens"
    )
    if weights <= usable and not requests:
        yield warning(
            f"by this estimate no request of {tokens:,} tokens fits, which vllm refuses",
            "lower --max-model-len or --max-num-batched-tokens, or use more cards",
        )


def memory_share(facts: DoctorFacts) -> float:
    try:
        return float(facts.options.get("--gpu-memory-utilization", 0.9))
    except ValueError:
        raise Unresolved from None


def _sharding(facts: DoctorFacts) -> Sharding:
    draft_layers = 0
    if facts.speculative_tokens:
        draft_layers = DSPARK_STAGES if facts.speculative_method == "dspark" else 1
    tensor, pipeline = map(facts.parallel_size, ("tensor", "pipeline"))
    return Sharding(tensor, facts.expert_ranks, pipeline, draft_layers)


def _longest_request(facts: DoctorFacts) -> int:
    longest: int = facts.config["max_position_embeddings"]
    is_automatic = str(facts.options.get("--max-model-len")) in ("auto", "-1")
    return longest if is_automatic else max(1, facts.options.number("--max-model-len", longest))
