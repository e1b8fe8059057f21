"""The servers that a soak stands for, on each release."""

import json
from typing import Any

from devkit.server import dspark, mtp
from devkit.stacks import RC3, RECIPES

SIZES = ("--max-model-len", "65536", "--max-num-seqs", "16", "--block-size", "128")
ASYNC = ("--async-scheduling",)
PRIORITY = ("--scheduling-policy", "priority")
CONNECTOR = {
    "kv_connector": "IdleConnector",
    "kv_connector_module_path": "dsv4_twin.soak.connector",
    "kv_role": "kv_producer",
}
DECODE_NODE = CONNECTOR | {"kv_connector": "LoadingConnector", "kv_role": "kv_consumer"}
_ONE_RANK = {"dp_size": 1, "tp_size": 1}
MOONCAKE = {
    "kv_connector": "MooncakeHybridConnector",
    "kv_role": "kv_producer",
    "kv_connector_extra_config": {"prefill": _ONE_RANK, "decode": _ONE_RANK},
}
RECOMPUTE = ("--additional-config", '{"recompute_scheduler_enable": true}')
# With these, the traffic `returning_chats` evicts chats from a cache of 3 GiB.
RETURNING_CHATS = {"count": 120, "chats": 16}
SHORT_CHUNKS = ("--max-num-batched-tokens", "2048", "--max-model-len", "32768")
WITH_PREFIX_CACHE = (RC3, "0.23.0", "0.26.0rc1", "0.30.0rc2", "0.35.0rc1")
# Of the traffic `agents`: its system prompt once, each turn's new tokens, and the last token of
# each reply but a chat's last, which was sampled and never computed.
AGENTS_IDEAL = 3000 + 8 * 30 * 700 + 8 * 29


def node(connector: dict[str, Any]) -> tuple[str, ...]:
    """Returns the flags of an engine with this KV connector."""
    # Before 0.21.0rc1, a connector turns the hybrid manager off unless the line says otherwise.
    hybrid = ("--no-disable-hybrid-kv-cache-manager",)
    return (*SIZES, *hybrid, "--kv-transfer-config", json.dumps(connector))


def usual_drafts(release: str) -> tuple[str, str]:
    return dspark(5) if _minor(release) >= 25 else mtp(1)


def _minor(release: str) -> int:
    return int(RECIPES[release].vllm.split(".")[1])


def synchronous(release: str) -> tuple[str, ...]:
    return () if release == RC3 else ("--no-async-scheduling",)


def soak_plan(release: str) -> dict[str, dict[str, Any]]:
    """Arguments for `Soak.run`, less the traffic. A tight cache holds about one longest request."""
    minor, sync = _minor(release), synchronous(release)
    tight, roomy = (0.6, 4) if release == RC3 else (11, 60)
    small_blocks = ("--block-size", "32") if minor > 20 else ()
    long_drafts: tuple[str, ...] = dspark(5) if minor >= 25 else mtp(3)
    # Before 0.23.0rc1, several draft tokens need large blocks.
    if minor >= 23:
        long_drafts += small_blocks
    servers = {
        "async, tight": ((*ASYNC, *mtp(2)), tight),
        "sync, by priority": ((*sync, *mtp(3), *PRIORITY), roomy),
        "async, long drafts": ((*ASYNC, *long_drafts, *PRIORITY), roomy),
        "sync, tight, no drafts": ((*sync, *small_blocks), tight),
    }
    return {
        name: {"flags": (*SIZES, *flags), "kv_gib": gib, "seed": seed, "refusals": 0.01}
        for seed, (name, (flags, gib)) in enumerate(servers.items())
    }
