"""Rules about ACL graphs."""

from collections.abc import Iterator

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error, warning
from dsv4_patch.launch.rule import rule
from dsv4_patch.launch.traits import Trait

_GRAPH_MODE = "--compilation-config.cudagraph_mode"


@rule()
def eager_with_graph_settings(facts: LaunchFacts) -> Iterator[Finding]:
    get = facts.options.get
    if get("--enforce-eager") and (
        get(_GRAPH_MODE, "NONE") != "NONE" or get("--compilation-config.cudagraph_capture_sizes")
    ):
        yield warning(
            "--enforce-eager leaves the graph settings in --compilation-config with no effect",
            "remove one of them",
        )


@rule()
def speculative_tokens_with_flashcomm(facts: LaunchFacts) -> Iterator[Finding]:
    """A graph's size must be a multiple of both the tokens per request and the tensor ranks."""
    has = facts.release.has
    if not has(Trait.GRAPHS_FOLLOW_FLASHCOMM) or has(Trait.ALIGNS_GRAPH_SIZES):
        return
    if not facts.has_flashcomm or facts.speculative_tokens <= 0:
        return
    step, ranks = facts.speculative_tokens + 1, facts.parallel_size("tensor")
    if step % ranks and ranks % step and _decodes_in_full_graphs(facts):
        fitting = [k for k in range(1, 16) if not (k + 1) % ranks or not ranks % (k + 1)]
        yield error(
            "with sequence parallelism (FlashComm1), one of num_speculative_tokens + 1 "
            f"({step}) and --tensor-parallel-size ({ranks}) must divide the other",
            f"use {' or '.join(map(str, fitting[:4]))} speculative tokens, or turn FlashComm1 off",
        )


def _decodes_in_full_graphs(facts: LaunchFacts) -> bool:
    options = facts.options
    if options.get("--enforce-eager") or options.number("--optimization-level", 2) < 2:
        return False
    mode = str(options.get(_GRAPH_MODE, "FULL_AND_PIECEWISE")).upper()
    if mode == "FULL_AND_PIECEWISE":
        return not facts.release.has(Trait.DOWNGRADES_MIXED_GRAPHS)
    return mode.startswith("FULL")
