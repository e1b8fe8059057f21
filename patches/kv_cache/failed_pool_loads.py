"""Reports a failed load from the AscendStore pool, for `failed-loads` to act on.

With several KV cache groups, the pool's connector only logs the failure, because vllm's scheduler
cannot handle it. The request then goes on from blocks that were never filled.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, compress
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, NeverMentions, has, lacks
from dsv4_patch.patches._adapters.connectors import (
    POOL,
    KVConnector,
    LayerwisePlane,
    PoolMetadata,
    PoolRequest,
    PoolWorker,
)
from dsv4_patch.patches._evidence import NO_V4_MODEL
from dsv4_patch.patches._servers import runs_v4, transfers_v4_kv
from dsv4_patch.patches.kv_cache._load_failures import failures, take_failures
from dsv4_patch.patches.kv_cache._pool_evidence import NO_HYBRID_POOL

_RECORD = f"{POOL}.kv_transfer:record_failed_blocks"
_LOAD = f"{POOL}.pool_worker:KVPoolWorker.start_load_kv"
_RECEIVER = f"{POOL}.kv_transfer:KVCacheStoreRecvingThread"

patch = Patch(
    "failed-pool-loads",
    symptom="after a failed load from the KV pool, a request answers from unfilled blocks.",
    releases={"vllm-ascend": ">=0.21.0rc1"},
    upstream="vllm-ascend pull request 9701 leaves hybrid caches out",
    delete_when="the pool reports every failed load of a hybrid cache",
    affects=transfers_v4_kv,
    unsupported_if=(
        NO_V4_MODEL,
        NO_HYBRID_POOL,
        Evidence(
            "its KV pool's back ends only log a failed load",
            lacks(_RECORD),
            has(_LOAD, "self.m_store.get(...)"),
            NeverMentions(POOL, "load_errors"),
        ),
    ),
    builds_on=("failed-loads",),
)
# Both ways to load must record their failures where this patch listens.
patch.relies_on(_LOAD, "record_failed_blocks(...)", "self._record_failed_request(...)")
patch.relies_on(_RECEIVER, "record_failed_blocks(...)")

# The requests that this thread is loading.
_loading: ContextVar[Sequence[PoolRequest]] = ContextVar("loading", default=())
# The ids of requests whose load failed. The scheduler acts within a few steps, so few are kept.
_failed: deque[str] = deque(maxlen=1024)


@patch.wraps(_LOAD, pinned=False)
def load_within_a_step(
    load: Callable[..., None], worker: PoolWorker, metadata: PoolMetadata
) -> None:
    with _marked_as_loading(metadata.requests):
        load(worker, metadata)
    if worker.load_async or not worker.use_compress:
        return
    if any(request.load_spec and request.load_spec.can_load for request in metadata.requests):
        _share_failures_between_ranks([request.req_id for request in metadata.requests])
    for request in metadata.requests:
        if request.req_id in _failed:
            # Its wrong KV is saved under keys that nobody will ask for. Skipping the save would
            # leak its blocks, on the releases whose scheduler waits for the save.
            request.block_hashes = [each[::-1] for each in request.block_hashes]


@patch.wraps(
    f"{POOL}.layerwise.planes.gva:GvaDataPlane._alloc_gvas_for_save", pinned=False, optional=True
)
def save_layers_of_the_others(
    prepare: Callable[..., None], plane: LayerwisePlane, requests: Sequence[PoolRequest]
) -> None:
    """With `use_layerwise`, this runs when the step's failed loads are known, and before saves."""
    if plane._worker.use_compress:
        if any(request.load_spec for request in requests):
            _share_failures_between_ranks([request.req_id for request in requests])
        for request in requests:
            if request.req_id in _failed:
                request.can_save = False
    prepare(plane, requests)


@patch.wraps(f"{_RECEIVER}._handle_request", pinned=False)
def load_between_steps(load: Callable[..., object], thread: object, request: PoolRequest) -> object:
    with _marked_as_loading([request]):
        return load(thread, request)


@patch.wraps(_RECORD, pinned=False)
def note_failed_blocks(record: Callable[..., set[int]], *args: Any) -> set[int]:
    blocks = record(*args)
    for request in _loading.get():
        # Block 0 is the null block.
        if lost := blocks.intersection(chain(*request.block_ids_by_group)) - {0}:
            _note_a_failure(request, lost)
    return blocks


@patch.wraps(
    f"{POOL}.pool_worker:BaseKVPoolWorker._record_failed_request", pinned=False, optional=True
)
def note_a_failed_request(
    record: Callable[..., None], worker: PoolWorker, request: PoolRequest
) -> None:
    """Notes a failure that 0.35.0rc1 records by request. vllm ignores those within a step."""
    record(worker, request)
    _note_a_failure(request, ())


@patch.wraps(
    f"{POOL}.ascend_store_connector:AscendStoreConnector.get_block_ids_with_load_errors",
    pinned=False,
)
def report_failures(report: Callable[..., set[int]], connector: KVConnector) -> set[str | int]:
    failed = take_failures()
    return report(connector) | (failed if runs_v4(connector._vllm_config) else set())


def _share_failures_between_ranks(request_ids: list[str]) -> None:
    """Marks a request as failed on every rank if its load failed on any.

    One rank's wrong KV reaches the others in the forward pass, and each rank saves a part of it.
    """
    import torch
    from vllm.distributed import get_pcp_group, get_tp_group

    flags = [each in _failed for each in request_ids]
    has_failed = torch.tensor(flags, dtype=torch.int32, device="cpu")
    for group in (get_tp_group(), get_pcp_group()):
        if group.world_size > 1:
            torch.distributed.all_reduce(has_failed, group=group.cpu_group)
    _failed.extend(compress(request_ids, has_failed.tolist()))


def _note_a_failure(request: PoolRequest, blocks: Iterable[int]) -> None:
    # With one KV group, upstream reports the failure itself.
    if len(request.block_ids_by_group) > 1:
        _failed.append(request.req_id)
        failures.put(request.req_id)
        for block in blocks:
            failures.put(block)


@contextmanager
def _marked_as_loading(requests: Sequence[PoolRequest]) -> Iterator[None]:
    token = _loading.set(requests)
    try:
        yield
    finally:
        _loading.reset(token)
