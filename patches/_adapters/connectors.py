"""vllm's KV connectors, and the loaders of vllm-ascend's Mooncake and AscendStore connectors."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.kv_cache import BlockIds
from dsv4_patch.patches._seams import HYBRID_CONNECTOR

POOL = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store"
_RECEIVER = f"{HYBRID_CONNECTOR}:KVCacheRecvingThread"
_RC3_RECEIVER = "vllm_ascend.distributed.mooncake_state_connector:KVCacheRecvingThread"
# A decode node's receiving thread, and its method that pulls one request's KV from a prefill node.
MOONCAKE_RECEIVER = f"{_RECEIVER} | {_RC3_RECEIVER}"
MOONCAKE_PULL = (
    f"{_RECEIVER}._transfer_kv_cache_all_groups | {_RC3_RECEIVER}._transfer_kv_cache_groups"
)

# JSON that the proxy passes from a prefill node to a decode node. Each connector has its own keys.
KVTransferParams = dict[str, Any]
# How many more tokens a connector can load, or None if it does not know yet. And whether it loads
# them between steps.
Offer = tuple[int | None, bool]


class KVConnector(Protocol):
    _vllm_config: VllmConfig

    def get_num_new_matched_tokens(self, request: object, computed: int, /) -> Offer: ...


class KVConnectorOutput(Protocol):
    """The ids of the requests whose transfers the workers have finished."""

    finished_sending: set[str] | None
    finished_recving: set[str] | None


class MooncakeScheduler(Protocol):
    """The scheduler's side of a Mooncake connector."""

    need_truncate: bool

    def _truncate_request_for_prefill(self, request: object) -> None: ...


class MooncakeReceiver(Protocol):
    """The thread of a decode node's worker that pulls KV from a prefill node."""

    vllm_config: VllmConfig


class PoolLoadSpec(Protocol):
    can_load: bool


class PoolRequest(Protocol):
    """What AscendStore's worker is told about a request."""

    req_id: str
    load_spec: PoolLoadSpec | None
    can_save: bool
    block_hashes: list[bytes]
    block_ids_by_group: BlockIds


class PoolMetadata(Protocol):
    requests: Sequence[PoolRequest]


class PoolWorker(Protocol):
    load_async: bool
    use_compress: bool


class LayerwisePlane(Protocol):
    """Finds the pool's addresses for a worker that moves each layer's KV by itself."""

    _worker: PoolWorker


def truncating_schedulers(connector: KVConnector | None) -> Iterator[MooncakeScheduler]:
    """Yields the scheduler's side of each connector that drops a prefill's last token.

    vllm-ascend's Mooncake connectors do that from 0.20.2rc1 on. A MultiConnector is searched too.
    """
    for inner in getattr(connector, "_connectors", ()):
        yield from truncating_schedulers(inner)
    side: Any = getattr(connector, "connector_scheduler", None)
    if hasattr(side, "_truncate_request_for_prefill") and side.need_truncate:
        yield side


def await_loads(metadata: object, request_ids: set[str]) -> None:
    """Has AscendStore's workers report the end of these requests' loads, and not of their saves.

    Up to 0.22.1rc1 they report every load unasked, and from 0.30.0rc1 on they report no save.
    A MultiConnector's metadata is searched too.
    """
    for inner in getattr(metadata, "metadata", ()):
        await_loads(inner, request_ids)
    getattr(metadata, "loading_req_ids", set[str]()).update(request_ids)
    getattr(metadata, "delayed_free_req_ids", set()).difference_update(request_ids)


def is_pulled(params: KVTransferParams | None) -> bool:
    """Whether the request's KV is to come from a prefill node."""
    return bool((params or {}).get("do_remote_prefill"))


def first_token(params: KVTransferParams | None) -> int | None:
    """Returns the reply's first token, if the prefill node has sampled it and sends it with the KV.

    Only vllm-ascend 0.13.0rc3 does. Later, the decode node samples that token.
    """
    return (params or {}).get("new_token_id")
