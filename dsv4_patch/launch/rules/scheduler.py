"""Rules about the scheduler and the KV cache's blocks."""

from collections.abc import Iterator

from dsv4_patch.cache.layout import C128_RATIO
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error, warning
from dsv4_patch.launch.rule import rule, v4
from dsv4_patch.launch.traits import Trait

_RETENTION_FLAG = "--prefix-cache-retention-interval"
_RETENTION_VARIABLE = "VLLM_PREFIX_CACHE_RETENTION_INTERVAL"


@rule()
def balance_scheduling(facts: LaunchFacts) -> Iterator[Finding]:
    is_checked = facts.has_balance_scheduling and facts.release.has(Trait.BALANCE_NEEDS_MIXED_NODE)
    if is_checked and facts.kv_role in ("kv_producer", "kv_consumer"):
        yield error(
            f"balance scheduling does not work on a {facts.kv_role} node",
            "remove VLLM_ASCEND_BALANCE_SCHEDULING or enable_balance_scheduling",
        )


@rule()
def recompute_scheduler(facts: LaunchFacts) -> Iterator[Finding]:
    if not facts.feature("recompute_scheduler_enable") or facts.kv_role == "kv_consumer":
        return
    fix = "keep it on decode nodes only, whose kv_role is kv_consumer"
    if facts.kv_role == "kv_producer":
        if facts.release.has(Trait.RECOMPUTE_IGNORED_ON_PREFILL):
            yield warning("recompute_scheduler_enable is ignored on a prefill node", fix)
    elif facts.release.has(Trait.RECOMPUTE_REFUSED_ON_MIXED):
        cause = "recompute_scheduler_enable is refused where prefill and decode share a node"
        yield error(cause, fix, absent=True)


@rule(v4)
def block_size(facts: LaunchFacts) -> Iterator[Finding]:
    given = facts.options.number("--block-size", facts.block_size)
    if given != facts.block_size:
        sizes = "32, 64 or 128" if facts.release.has(Trait.SEVERAL_BLOCK_SIZES) else "128"
        yield warning(f"--block-size {given} is replaced by {facts.block_size}", f"use {sizes}")


@rule(v4)
def retention_interval(facts: LaunchFacts) -> Iterator[Finding]:
    has_flag = _RETENTION_FLAG in facts.release.flags
    # 0.29.0rc1 has both.
    if _RETENTION_VARIABLE in facts.release.variables and not (
        has_flag and facts.options.is_given(_RETENTION_FLAG)
    ):
        setting = _RETENTION_VARIABLE
    elif has_flag:
        setting = _RETENTION_FLAG
    else:
        return
    # The releases with the flag count a C128 block in the tokens that it spans.
    step = facts.block_size * (C128_RATIO if has_flag else 1)
    interval = facts.options.number(setting, 0)
    if interval < 0 or interval % step:
        cause = f"{setting} is {interval}, and not a multiple of the scheduler's block, {step}"
        yield error(cause, f"use {max(step, interval // step * step)}")
