"""Keeps the AscendStore pool from saving a sliding window that the request no longer holds.

The pool saves whatever it lacks of a prompt, including the window at the end of each C128 block.
After a prefix hit, a request has the null block in place of the windows before the hit. The pool
saves that block, and each request that later resumes there reads it as its window.
"""

from collections.abc import Callable, Sequence
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.connectors import POOL, KVConnector, PoolRequest
from dsv4_patch.patches._evidence import NO_V4_MODEL
from dsv4_patch.patches._servers import runs_v4, transfers_v4_kv
from dsv4_patch.patches.kv_cache._pool_evidence import NO_HYBRID_POOL

# For each group, which of its blocks are saved. None means all.
_Masks = tuple[Sequence[bool] | None, ...]

_THREADS = f"{POOL}.kv_transfer"
_LAYERWISE_MASKS = "_compute_reachable_store_masks"

patch = Patch(
    "pool-windows",
    symptom="after a prefix hit, the KV pool saves a wrong sliding window for others to load.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="the pool skips null blocks only in Mamba's groups",
    delete_when="the pool skips them in every group",
    affects=transfers_v4_kv,
    unsupported_if=(NO_V4_MODEL, NO_HYBRID_POOL),
)
patch.relies_on(
    f"{_THREADS}:KVCacheStoreSendingThread", "self._skip_null_blocks(req_meta, group_id)"
)
patch.relies_on(
    f"{POOL}.token_database | {POOL}.metadata | {POOL}.config_data",
    "if skip_null_blocks and block_id <= 0:\n    continue",
)

# A worker process serves one model.
_is_v4 = False


@patch.wraps(f"{POOL}.ascend_store_connector:AscendStoreConnector.register_kv_caches", pinned=False)
def note_the_model(register: Callable[..., None], connector: KVConnector, *args: Any) -> None:
    global _is_v4
    _is_v4 = runs_v4(connector._vllm_config)
    register(connector, *args)


@patch.wraps(f"{_THREADS}:KVTransferThread._skip_null_blocks", pinned=False)
def skip_in_every_group(skips: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    return _is_v4 or skips(*args, **kwargs)


@patch.wraps(
    f"{POOL}.layerwise.pool_worker:LayerwiseKVPoolWorker.{_LAYERWISE_MASKS}"
    f" | {POOL}.pool_worker:KVPoolWorker.{_LAYERWISE_MASKS}",
    pinned=False,
    optional=True,
)
def mask_null_blocks(
    compute: Callable[..., _Masks | None], worker: object, request: PoolRequest
) -> _Masks | None:
    """Does the same for `use_layerwise`."""
    masks = compute(worker, request)
    if not _is_v4:
        return masks
    tables = request.block_ids_by_group
    return tuple(map(_without_nulls, masks or [None] * len(tables), tables))


def _without_nulls(mask: Sequence[bool] | None, table: Sequence[int]) -> Sequence[bool] | None:
    if mask is None:
        return None if all(table) else [bool(block) for block in table]
    return [bool(is_saved and block) for is_saved, block in zip(mask, table, strict=False)]
