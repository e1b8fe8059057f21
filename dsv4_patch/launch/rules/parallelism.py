"""Rules about the parallel sizes, and the features that depend on them."""

from collections.abc import Iterator

from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error, warning
from dsv4_patch.launch.options import ADDITIONAL_CONFIG, Unresolved
from dsv4_patch.launch.rule import rule, v4, v4_checkpoint
from dsv4_patch.launch.traits import Trait

_FLASHCOMM = "FlashComm1 (VLLM_ASCEND_ENABLE_FLASHCOMM1 or enable_flashcomm1)"
# V4-Pro's sizes. Each is a multiple of V4-Flash's, so what does not divide it fits no published V4.
_MOST_HEADS, _MOST_GROUPS = 128, 16
# The attention op needs a multiple of this many heads on each rank.
_HEAD_MULTIPLE = 4


@rule()
def flashcomm_needs_ranks(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.feature("enable_flashcomm1") and facts.parallel_size("tensor") == 1:
        yield _flashcomm_needs(facts, "--tensor-parallel-size above 1")


@rule(v4)
def flashcomm_needs_expert_parallel(facts: LaunchFacts) -> Iterator[Finding]:
    if facts.feature("enable_flashcomm1") and not facts.is_expert_parallel:
        yield _flashcomm_needs(facts, "--enable-expert-parallel")


def _flashcomm_needs(facts: LaunchFacts, setting: str) -> Finding:
    cause, fix = f"{_FLASHCOMM} needs {setting}", "add that, or turn FlashComm1 off"
    if facts.release.has(Trait.CHECKS_FLASHCOMM):
        return error(cause, fix, absent=True)
    return warning(f"{cause}, and is switched off without it", fix)


@rule(v4)
def dsa_cp_needs_flashcomm(facts: LaunchFacts) -> Iterator[Finding]:
    is_checked = facts.release.has(Trait.DSA_CP_NEEDS_FLASHCOMM)
    if is_checked and facts.feature("enable_dsa_cp") and not facts.has_flashcomm:
        cause = f"on this release, enable_dsa_cp needs {_FLASHCOMM}"
        yield error(cause, "export VLLM_ASCEND_ENABLE_FLASHCOMM1=1, or remove it", absent=True)


@rule(v4)
def dsa_cp_excludes_pcp(facts: LaunchFacts) -> Iterator[Finding]:
    is_checked = facts.release.has(Trait.DSA_CP_EXCLUDES_PCP)
    if is_checked and facts.feature("enable_dsa_cp") and facts.parallel_size("prefill-context") > 1:
        cause = "enable_dsa_cp does not work with --prefill-context-parallel-size"
        yield error(cause, "remove enable_dsa_cp")


@rule(v4)
def tensor_ranks(facts: LaunchFacts) -> Iterator[Finding]:
    heads = facts.config.get("num_attention_heads", _MOST_HEADS)
    groups = facts.config.get("o_groups", _MOST_GROUPS)
    ranks = facts.parallel_size("tensor")
    divides = not (heads % ranks or groups % ranks)
    multiple = _HEAD_MULTIPLE
    try:
        # With DSA-CP, each rank computes all heads for its own tokens.
        if facts.feature("enable_dsa_cp"):
            multiple = 1
    except Unresolved:
        if divides:
            raise
    sizes = range(1, min(heads, 1024) + 1)
    fitting = [n for n in sizes if not (heads % (n * multiple) or groups % n)]
    fix = f"use {', '.join(map(str, fitting))}, with --data-parallel-size for the other cards"
    if not divides:
        whose = "this model's" if facts.config else "any published V4's, such as V4-Pro's"
        cause = f"does not divide {whose} {heads} heads and {groups} output groups"
        yield error(f"--tensor-parallel-size {ranks} {cause}", fix)
    elif ranks not in fitting:
        cause = f"leaves {heads // ranks} heads per rank, and they must be a multiple of {multiple}"
        yield error(f"--tensor-parallel-size {ranks} {cause}", fix)


@rule(v4_checkpoint)
def expert_ranks(facts: LaunchFacts) -> Iterator[Finding]:
    ranks = facts.expert_ranks
    sizes = f"{ranks} ranks (tensor x data x prefill-context parallel)"
    if facts.is_expert_parallel:
        if (experts := facts.config.get("n_routed_experts", 0) + _redundant_experts(facts)) % ranks:
            cause = f"--enable-expert-parallel cannot share {experts} experts among {sizes}"
            yield error(cause, f"choose sizes whose product divides {experts}")
    elif (width := facts.config.get("moe_intermediate_size", 0)) % ranks:
        cause = f"each expert's width, {width}, cannot be split among {sizes}"
        yield error(cause, "change the sizes, or add --enable-expert-parallel", absent=True)


def _redundant_experts(facts: LaunchFacts) -> int:
    """Releases have had three names for this setting. A later one in this list wins."""
    count = 0
    for setting in (
        "--eplb-config.num_redundant_experts",
        f"{ADDITIONAL_CONFIG}.init_redundancy_expert",
        f"{ADDITIONAL_CONFIG}.eplb_config.num_redundant_experts",
    ):
        count = facts.options.number(setting, count)
    return count


@rule()
def visible_cards(facts: LaunchFacts) -> Iterator[Finding]:
    options = facts.options
    visible = options.get("ASCEND_RT_VISIBLE_DEVICES")
    backends = map(options.get, ("--distributed-executor-backend", "--data-parallel-backend"))
    if not visible or options.number("--nnodes", 1) > 1 or "ray" in backends:
        return
    if options.is_given("--data-parallel-size-local"):
        needed = options.number("--data-parallel-size-local", 1)
    else:
        needed = 1 if options.is_given("--data-parallel-rank") else facts.parallel_size("data")
    for kind in ("tensor", "pipeline", "prefill-context"):
        needed *= facts.parallel_size(kind)
    if needed > (cards := len(visible.strip(",").split(","))):
        yield error(
            f"this node's ranks need {needed} cards, and ASCEND_RT_VISIBLE_DEVICES names {cards}",
            "name more, or lower the parallel sizes",
            absent=True,
        )
