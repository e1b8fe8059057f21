"""Rules about 0.13.0rc3's own scheduler, prefix cache and expert kernels."""

from collections.abc import Iterator

from dsv4_patch.launch.connectors import POOL_CONNECTOR, connectors_in
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error, warning
from dsv4_patch.launch.options import KV_TRANSFER_CONFIG
from dsv4_patch.launch.rule import rule, v4
from dsv4_patch.launch.rules.experts import fused_decode_findings, v4_with_swiglu_limit
from dsv4_patch.launch.rules.prefix_cache import OFFLOADING, unproved, v4_with_prefix_caching

_ring_rule = rule(v4_with_prefix_caching, enforced_by="ring-snapshots")


@_ring_rule
def prefix_cache_with_pool(facts: LaunchFacts) -> Iterator[Finding]:
    """This release's pool knows nothing of the ring."""
    connectors = connectors_in(facts.options.document(KV_TRANSFER_CONFIG))
    if any(each.name == POOL_CONNECTOR for each in connectors):
        yield unproved(f"this release's {POOL_CONNECTOR}")


@_ring_rule
def prefix_cache_with_both_roles(facts: LaunchFacts) -> Iterator[Finding]:
    """A pull would overwrite shared blocks. A decode node keeps no cache, so it can start."""
    if facts.kv_role == "kv_both" and not facts.options.is_given(OFFLOADING):
        yield unproved("this release's connectors in the role kv_both")


@_ring_rule
def prefix_cache_with_pipeline(facts: LaunchFacts) -> Iterator[Finding]:
    """A snapshot is stored in the pages of the C4 layers, and a stage may have too few."""
    if facts.parallel_size("pipeline") > 1:
        yield unproved("this release's pipeline parallelism")


@_ring_rule
def prefix_cache_without_chunks(facts: LaunchFacts) -> Iterator[Finding]:
    """A prefill then does not attend to the tokens that were computed before it."""
    if not facts.options.get("--enable-chunked-prefill", True):
        yield unproved("--no-enable-chunked-prefill")


@_ring_rule
def prefix_cache_with_kv_tnd(facts: LaunchFacts) -> Iterator[Finding]:
    """A prefill then does not attend to the tokens that were computed before it."""
    if facts.additional("enable_kv_tnd"):
        yield unproved("enable_kv_tnd")


@rule(v4, enforced_by="small-chunks", holds_without_patch=True)
def batch_under_a_block(facts: LaunchFacts) -> Iterator[Finding]:
    block, number = facts.block_size, facts.options.number
    batch = number("--max-num-batched-tokens", block)
    if batch < block and batch < number("--max-model-len", block):
        yield error(
            f"this release cuts V4's prompts only every {block} tokens, so "
            f"--max-num-batched-tokens must be at least {block}",
            "raise it",
        )


@rule(v4, enforced_by="small-chunks")
def threshold_under_a_block(facts: LaunchFacts) -> Iterator[Finding]:
    block = facts.block_size
    if 0 < facts.options.number("--long-prefill-token-threshold", 0) < block:
        cause = f"--long-prefill-token-threshold is raised to {block}, which is one block"
        yield warning(cause, f"use {block} or more")


@rule(v4_with_swiglu_limit, enforced_by="swiglu-limit", holds_without_patch=True)
def rc3_fused_decode_op(facts: LaunchFacts) -> Iterator[Finding]:
    yield from fused_decode_findings(facts, "swiglu-limit")
