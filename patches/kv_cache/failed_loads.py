"""Fails or recomputes a request whose KV did not arrive, as kv_load_failure_policy says.

V4's Mooncake connectors log a failed transfer and report it as done, so the decode node answers
from whatever its blocks held. When another connector does report the blocks, vllm's scheduler takes
the cache for one group, and the engine dies.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._seams import HYBRID_CONNECTOR, MODEL, SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import runs_v4, transfers_v4_kv
from dsv4_patch.patches.kv_cache._load_failures import failures, take_failures

_TRANSFER = (
    f"{HYBRID_CONNECTOR}:KVCacheRecvingThread._transfer_kv_cache_all_groups | vllm_ascend"
    ".distributed.mooncake_state_connector:KVCacheRecvingThread._transfer_kv_cache_groups"
)
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1"

patch = Patch(
    "failed-loads",
    symptom="after a failed KV transfer, a decode node answers from blocks that were never filled.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="vllm-ascend issue 17044",
    delete_when="the connectors report failures, and vllm handles them with several KV groups",
    affects=transfers_v4_kv,
    needed_with=MODEL,
)
patch.uses(f"{SCHEDULER}._handle_invalid_blocks", "invalid_block_ids")


@patch.wraps(_TRANSFER, pinned=False)
def note_a_failure(transfer: Callable[..., Any], thread: Any, task: dict[str, Any]) -> Any:
    """This is before the load is reported as done, so the scheduler cannot hear of it too late."""
    try:
        return transfer(thread, task)
    except Exception:
        if runs_v4(thread.vllm_config):
            failures.put(task["request_id"])
        raise


@patch.wraps(f"{_CONNECTOR}.get_block_ids_with_load_errors", pinned=False)
def report_failures(report: Callable[..., set[Any]], connector: Any) -> set[Any]:
    return report(connector) | take_failures()


@after_the_engine_starts(patch)
def handle_whole_requests(core: Any) -> None:
    if not transfers_v4_kv(core.vllm_config):
        return
    scheduler, update = core.scheduler, core.scheduler.update_from_output
    recomputes = scheduler.recompute_kv_load_failures

    def update_from_output(*args: Any) -> Any:
        try:
            return update(*args)
        finally:
            scheduler.recompute_kv_load_failures = recomputes

    scheduler.update_from_output = update_from_output
    scheduler._handle_invalid_blocks = lambda failed, *_: _handle_failures(scheduler, failed)


def _handle_failures(scheduler: Any, failed: set[int | str]) -> set[str]:
    """Returns the requests that the scheduler is to end with an error."""
    cache = scheduler.kv_cache_manager
    # Block 0 is the null block.
    failed_blocks = {each for each in failed if isinstance(each, int) and each}

    def blocks_of(request: Any) -> set[int]:
        return set(chain(*cache.get_block_ids(request.request_id)))

    affected = [
        request
        for name, request in scheduler.requests.items()
        if not request.is_finished() and (name in failed or failed_blocks & blocks_of(request))
    ]
    if failed_blocks:
        cache.evict_blocks(failed_blocks)
    for request in affected:
        if request.status.name != "WAITING_FOR_REMOTE_KVS":
            # It was loaded within a step, so it has computed from those rows and cached the result.
            cache.evict_blocks(blocks_of(request))
            # A step in flight may bring it another token, so it cannot be wound back.
            scheduler.recompute_kv_load_failures = False
    names = {request.request_id for request in affected}
    outcome = "is computed here" if scheduler.recompute_kv_load_failures else "ends with an error"
    for name in names:
        logger.error("dsv4-patch: the KV of request %s did not arrive, so it %s", name, outcome)
    if not scheduler.recompute_kv_load_failures:
        return names
    for request in affected:
        # No shorter prefix will do, as only the last window was sent.
        request.num_computed_tokens = 0
    scheduler.failed_recving_kv_req_ids |= names
    return set()
