"""Checks the parallel sizes against the model's heads, groups and experts, and the cards."""

from collections.abc import Iterator

from dsv4_patch.tools.doctor.finding import Finding, error
from dsv4_patch.tools.doctor.server import EXTRA, Server

# V4-Pro's. Each is a multiple of Flash's, so what does not divide it fits no published V4.
_LARGEST = {"num_attention_heads": 128, "o_groups": 16}
_HEADS_AN_OP_TAKES = 4


def tensor_ranks(server: Server) -> Iterator[Finding]:
    ranks = server.size("tensor")
    heads, groups = (server.config.get(key, most) for key, most in _LARGEST.items())
    whose = "this model's" if server.config else "any published V4's, such as V4-Pro's"
    # With this, each rank computes all heads for its own tokens.
    least = 1 if server.feature("enable_dsa_cp") else _HEADS_AN_OP_TAKES
    fitting = [n for n in range(1, min(heads, 1024) + 1) if not (heads % (n * least) or groups % n)]
    cure = f"use {', '.join(map(str, fitting))}, with --data-parallel-size for the other cards"
    if heads % ranks or groups % ranks:
        cause = f"does not divide {whose} {heads} heads and {groups} output groups"
        yield error(f"--tensor-parallel-size {ranks} {cause}", cure)
    elif ranks not in fitting:
        cause = f"leaves {heads // ranks} heads a rank, and attention needs a multiple of {least}"
        yield error(f"--tensor-parallel-size {ranks} {cause}", cure)


def expert_ranks(server: Server) -> Iterator[Finding]:
    if not server.config:
        return
    ranks = server.expert_ranks
    sizes = f"{ranks} ranks (tensor x data x prefill-context parallel)"
    if server.is_expert_parallel:
        spares = server.launch.number(
            f"{EXTRA}.eplb_config.num_redundant_experts",
            server.launch.number(
                f"{EXTRA}.init_redundancy_expert",
                server.launch.number("--eplb-config.num_redundant_experts", 0),
            ),
        )
        if (experts := server.config.get("n_routed_experts", 0) + spares) % ranks:
            cause = f"--enable-expert-parallel cannot share {experts} experts among {sizes}"
            yield error(cause, f"choose sizes whose product divides {experts}")
    elif (width := server.config.get("moe_intermediate_size", 0)) % ranks:
        cause = f"each expert's width, {width}, cannot be split among {sizes}"
        yield error(cause, "change the sizes, or add --enable-expert-parallel", absent=True)


def visible_cards(server: Server) -> Iterator[Finding]:
    launch = server.launch
    visible = launch.get("ASCEND_RT_VISIBLE_DEVICES")
    backends = (
        launch.get(f"--{each}-backend") for each in ("distributed-executor", "data-parallel")
    )
    if not visible or launch.number("--nnodes", 1) > 1 or "ray" in backends:
        return
    engines = 1 if "--data-parallel-rank" in launch.flags else server.size("data")
    engines = launch.number("--data-parallel-size-local", engines)
    needed = engines * server.size("tensor") * server.size("pipeline")
    needed *= server.size("prefill-context")
    if needed > (cards := len(visible.strip(",").split(","))):
        yield error(
            f"this node's ranks need {needed} cards, and ASCEND_RT_VISIBLE_DEVICES names {cards}",
            "name more, or lower the parallel sizes",
            absent=True,
        )
