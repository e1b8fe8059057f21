"""Rules about who chooses the data-parallel engine for a request."""

from collections.abc import Iterator

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, warning
from dsv4_patch.launch.rule import rule
from dsv4_patch.launch.rules.prefix_cache import GROUP, v4_with_prefix_caching
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.overlay.seams import Seam

# With any of these, a load balancer in front of the server chooses the engine, or its node.
_OUTSIDE_FLAGS = (
    "--data-parallel-external-lb",
    "--data-parallel-multi-port-external-lb",
    "--data-parallel-hybrid-lb",
)
_RANK_FLAGS = ("--data-parallel-rank", "--data-parallel-start-rank")


@rule(v4_with_prefix_caching)
def external_load_balancer(facts: LaunchFacts) -> Iterator[Finding]:
    options = facts.options
    flags = [*filter(options.get, _OUTSIDE_FLAGS), *filter(options.is_given, _RANK_FLAGS)]
    if not flags or options.get("--headless") or facts.kv_role == "kv_consumer":
        return
    if not _has_a_prefix_cache(facts):
        return
    cure = "use vllm-router with --policy consistent_hash, and send X-Session-ID with each request"
    if facts.kv_role == "kv_producer":
        cure = "start the proxy of vllm-ascend 0.35.0rc1 or later with --enable-prefill-affinity"
    yield warning(
        f"with {flags[0]}, a chat hits the prefix cache only if your load balancer sends all its "
        "turns to one server",
        f"{cure}; see docs/routing.md",
    )


def _has_a_prefix_cache(facts: LaunchFacts) -> bool:
    group = (each for each in facts.overlay.patches if each.opt_in_group == GROUP)
    stock_has_none = facts.release.upstream.find(Seam.parse(RC3_MARKER))
    return not stock_has_none or any(map(facts.overlay.fits, group))
