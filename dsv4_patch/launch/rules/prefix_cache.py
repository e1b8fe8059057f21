"""Rules that refuse the settings with which the `prefix-cache` group has not been proved.

Each setting has its own rule. To allow one, delete its rule.
"""

from collections.abc import Iterator

from dsv4_patch.launch.connectors import POOL_CONNECTOR, connectors_in
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error, note
from dsv4_patch.launch.options import KV_TRANSFER_CONFIG
from dsv4_patch.launch.rule import rule, v4
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay.settings import ENABLE

GROUP = "prefix-cache"
OFFLOADING = "--kv-offloading-size"
_PROVED_CONNECTORS = (
    "MooncakeConnectorV1",
    "MooncakeConnectorV2",
    "MooncakeHybridConnector",
    "MultiConnector",
    POOL_CONNECTOR,
)
_PROVED_SCHEDULERS = (
    "vllm_ascend.core.recompute_scheduler.RecomputeScheduler",
    "vllm_ascend.core.recompute_scheduler.AsyncRecomputeScheduler",
)


def v4_with_prefix_caching(facts: LaunchFacts) -> bool | None:
    return facts.is_v4 if facts.options.get("--enable-prefix-caching", True) else False


def unproved(setting: str) -> Finding:
    fix = f"go without that, or take {GROUP} out of {ENABLE}"
    return error(f"{GROUP} has not been proved with {setting}", fix)


_group_rule = rule(v4_with_prefix_caching, enforced_by=GROUP)
# Some of these settings would silently drop the block copies that this patch relies on.
_partial_blocks_rule = rule(v4_with_prefix_caching, enforced_by="partial-blocks")


@rule(v4)
def prefix_cache_without_caching(facts: LaunchFacts) -> Iterator[Finding]:
    patches = (each for each in facts.overlay.patches if each.opt_in_group == GROUP)
    if not facts.options.get("--enable-prefix-caching", True) and any(
        map(facts.overlay.fits, patches)
    ):
        yield note(f"{GROUP} is enabled, but does nothing because of --no-enable-prefix-caching")


@_group_rule
def prefix_cache_with_connector(facts: LaunchFacts) -> Iterator[Finding]:
    # vllm sets up a connector for offloading, and the rule for that names it more clearly.
    if facts.options.is_given(OFFLOADING):
        return
    for connector in connectors_in(facts.options.document(KV_TRANSFER_CONFIG)):
        name = facts.options.known(connector.name)
        if name is not None and name not in _PROVED_CONNECTORS:
            yield unproved(f"the KV connector {name}")


@_partial_blocks_rule
def prefix_cache_with_pool_mode(facts: LaunchFacts) -> Iterator[Finding]:
    """Of the pool's layerwise modes, only that of the tutorials has been proved."""
    known, has_planes = facts.options.known, facts.release.has(Trait.LAYERWISE_POOL_PLANES)
    for name, options, _ in connectors_in(facts.options.document(KV_TRANSFER_CONFIG)):
        if name != POOL_CONNECTOR:
            continue
        if known(options.get("use_layerwise")):
            if not has_planes:
                yield unproved(f"use_layerwise in this release's {name}")
            elif known(options.get("backend", "mooncake")) not in (None, "memcache"):
                yield unproved(f"use_layerwise in {name}, except with the backend memcache")
        for option in filter(options.get, ("layerwise_num_shared_buffers", "store_tp_size")):
            yield unproved(f"{option} in {name}")


@_group_rule
def prefix_cache_with_offloading(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.options.is_given(OFFLOADING):
        yield unproved("KV offloading")


@_group_rule
def prefix_cache_with_events(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.options.get("--kv-events-config.enable_kv_cache_events"):
        yield unproved("KV cache events")


@_group_rule
def prefix_cache_with_pcp(facts: LaunchFacts) -> Iterator[Finding]:
    """Before 0.27.1rc1, each rank holds only a part of each block."""
    is_sharded = not facts.release.has(Trait.PCP_REPLICATES_THE_CACHE)
    if is_sharded and facts.parallel_size("prefill-context") > 1:
        yield unproved("this release's context parallelism (--prefill-context-parallel-size)")


@_group_rule
def prefix_cache_with_dcp(facts: LaunchFacts) -> Iterator[Finding]:
    """Each rank holds only a part of each block."""
    if facts.parallel_size("decode-context") > 1:
        yield unproved("context parallelism (--decode-context-parallel-size)")


@_partial_blocks_rule
def prefix_cache_with_early_pipeline(facts: LaunchFacts) -> Iterator[Finding]:
    """Before 0.21.0rc1, a stage fails on the other stages' attention sinks as it loads V4."""
    cannot_load = facts.release.has(Trait.EACH_STAGE_LOADS_EVERY_SINK)
    if cannot_load and facts.parallel_size("pipeline") > 1:
        yield unproved("this release's pipeline parallelism")


@_partial_blocks_rule
def prefix_cache_with_scheduler(facts: LaunchFacts) -> Iterator[Finding]:
    scheduler = facts.options.get("--scheduler-cls")
    if scheduler and scheduler not in _PROVED_SCHEDULERS:
        yield unproved(f"the scheduler {scheduler}")


@_partial_blocks_rule
def prefix_cache_with_balancing(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.has_balance_scheduling:
        yield unproved("balance scheduling")


@_partial_blocks_rule
def prefix_cache_with_v2_runner(facts: LaunchFacts) -> Iterator[Finding]:
    """Before 0.30.0rc1, it makes no copies, or makes them with vllm's code for a GPU's layout."""
    release = facts.release
    is_proved = release.has(Trait.V2_RUNNER_COPIES_BLOCKS) or not release.has(Trait.V1_RUNNER)
    if not is_proved and facts.asks_for_v2_runner:
        yield unproved("this release's V2 model runner")


@_partial_blocks_rule
def prefix_cache_with_routed_experts(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.options.get("--enable-return-routed-experts"):
        yield unproved("--enable-return-routed-experts")


@_partial_blocks_rule
def prefix_cache_on_another_card(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.card not in (None, "A2", "A3"):
        yield unproved("another card than an A2 or A3")
