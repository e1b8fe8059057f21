"""Rules that refuse the settings with which the `prefix-cache` group has not been proved.

Each setting has its own rule. To allow one, delete its rule.
"""

from collections.abc import Iterator

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error
from dsv4_patch.launch.options import KV_TRANSFER_CONFIG
from dsv4_patch.launch.rule import rule
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay.settings import ENABLE

GROUP = "prefix-cache"
_OFFLOADING = "--kv-offloading-size"


def v4_with_prefix_caching(facts: LaunchFacts) -> bool | None:
    return facts.is_v4 if facts.options.get("--enable-prefix-caching", True) else False


def unproved(setting: str) -> Finding:
    fix = f"go without that, or take {GROUP} out of {ENABLE}"
    return error(f"{GROUP} has not been proved with {setting}", fix)


_group_rule = rule(v4_with_prefix_caching, enforced_by=GROUP)
# Some of these settings would silently drop the block copies that this patch relies on.
_partial_blocks_rule = rule(v4_with_prefix_caching, enforced_by="partial-blocks")


@_group_rule
def prefix_cache_with_connector(facts: LaunchFacts) -> Iterator[Finding]:
    # vllm sets up a connector for offloading, and the next rule names that more clearly.
    if facts.options.is_given(KV_TRANSFER_CONFIG) and not facts.options.is_given(_OFFLOADING):
        yield unproved("a KV connector")


@_group_rule
def prefix_cache_with_offloading(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.options.is_given(_OFFLOADING):
        yield unproved("KV offloading")


@_group_rule
def prefix_cache_with_events(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.options.get("--kv-events-config.enable_kv_cache_events"):
        yield unproved("KV cache events")


@_group_rule
def prefix_cache_with_pcp(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.parallel_size("prefill-context") > 1:
        yield unproved("context parallelism (--prefill-context-parallel-size)")


@_group_rule
def prefix_cache_with_dcp(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.parallel_size("decode-context") > 1:
        yield unproved("context parallelism (--decode-context-parallel-size)")


@_group_rule
def prefix_cache_with_dsa_cp(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.additional("enable_dsa_cp"):
        yield unproved("context parallelism (enable_dsa_cp)")


@_group_rule
def prefix_cache_with_pipeline(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.parallel_size("pipeline") > 1:
        yield unproved("pipeline parallelism")


@_partial_blocks_rule
def prefix_cache_with_scheduler(facts: LaunchFacts) -> Iterator[Finding]:
    if scheduler := facts.options.get("--scheduler-cls"):
        yield unproved(f"the scheduler {scheduler}")


@_partial_blocks_rule
def prefix_cache_with_balancing(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.has_balance_scheduling:
        yield unproved("balance scheduling")


@_partial_blocks_rule
def prefix_cache_with_v2_runner(facts: LaunchFacts) -> Iterator[Finding]:
    """The V2 runner has been proved only on the releases that have no other."""
    if facts.release.has(Trait.V1_RUNNER) and facts.asks_for_v2_runner:
        yield unproved("this release's V2 model runner")


@_partial_blocks_rule
def prefix_cache_with_routed_experts(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.options.get("--enable-return-routed-experts"):
        yield unproved("--enable-return-routed-experts")


@_partial_blocks_rule
def prefix_cache_on_another_card(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.card not in (None, "A2", "A3"):
        yield unproved("another card than an A2 or A3")
