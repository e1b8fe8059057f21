"""Reports a failed load from the AscendStore pool, for `failed-loads` to act on.

With several KV groups the pool's connector only logs it, to spare vllm's scheduler, and the request
goes on from blocks that were never filled.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, compress
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._servers import runs_v4, transfers_v4_kv
from dsv4_patch.patches.kv_cache._load_failures import failures, take_failures

_POOL = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store"
_RECORD = f"{_POOL}.kv_transfer:record_failed_blocks"

patch = Patch(
    "failed-pool-loads",
    symptom="after a failed load from the KV pool, a request answers from blocks never filled.",
    releases={"vllm-ascend": ">=0.21.0rc1"},
    upstream="vllm-ascend pull request 9701 leaves hybrid caches out",
    delete_when="the pool reports every failed load of a hybrid cache",
    affects=transfers_v4_kv,
    needed_with=_RECORD,
    builds_on=("failed-loads",),
)
# The requests that this thread is loading.
_loading: ContextVar[Sequence[Any]] = ContextVar("loading", default=())
# Those whose load has failed. The scheduler acts within a few steps, so the latest are enough.
_failed: deque[str] = deque(maxlen=1024)


@patch.wraps(f"{_POOL}.pool_worker:KVPoolWorker.start_load_kv", pinned=False)
def load_within_a_step(load: Callable[..., None], worker: Any, metadata: Any) -> None:
    with _noting(metadata.requests):
        load(worker, metadata)
    if worker.load_async or not worker.use_compress:
        return
    if any(request.load_spec and request.load_spec.can_load for request in metadata.requests):
        _hear_from_the_other_ranks([request.req_id for request in metadata.requests])
    for request in metadata.requests:
        if request.req_id in _failed:
            # What it computes until it is ended goes under keys that nobody will ask for. To skip
            # the save would leak its blocks, on releases whose scheduler waits for that.
            request.block_hashes = [each[::-1] for each in request.block_hashes]


@patch.wraps(f"{_POOL}.kv_transfer:KVCacheStoreRecvingThread._handle_request", pinned=False)
def load_between_steps(load: Callable[..., Any], thread: Any, request: Any) -> Any:
    with _noting([request]):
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
    f"{_POOL}.pool_worker:BaseKVPoolWorker._record_failed_request", pinned=False, optional=True
)
def note_a_failed_request(record: Callable[..., None], worker: Any, request: Any) -> None:
    """0.35.0rc1 reports some failures so, and vllm heeds them only for a load between steps."""
    record(worker, request)
    _note_a_failure(request, ())


@patch.wraps(
    f"{_POOL}.ascend_store_connector:AscendStoreConnector.get_block_ids_with_load_errors",
    pinned=False,
)
def report_failures(report: Callable[..., set[Any]], connector: Any) -> set[Any]:
    failed = take_failures()
    return report(connector) | (failed if runs_v4(connector._vllm_config) else set())


def _hear_from_the_other_ranks(names: list[str]) -> None:
    """One rank's bad rows reach the others in the forward pass, and each saves some of the KV."""
    import torch
    from vllm.distributed import get_pcp_group, get_tp_group

    has_failed = torch.tensor([name in _failed for name in names], dtype=torch.int32, device="cpu")
    for group in (get_tp_group(), get_pcp_group()):
        if group.world_size > 1:
            torch.distributed.all_reduce(has_failed, group=group.cpu_group)
    _failed.extend(compress(names, has_failed.tolist()))


def _note_a_failure(request: Any, blocks: Iterable[int]) -> None:
    # With one KV group, upstream reports the failure itself.
    if len(request.block_ids_by_group) > 1:
        _failed.append(request.req_id)
        for each in (request.req_id, *blocks):
            failures.put(each)


@contextmanager
def _noting(requests: Sequence[Any]) -> Iterator[None]:
    token = _loading.set(requests)
    try:
        yield
    finally:
        _loading.reset(token)
