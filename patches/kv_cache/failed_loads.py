"""Fails or recomputes a request whose KV did not arrive, as kv_load_failure_policy says.

V4's Mooncake connectors log a failed transfer and report it as done, so the decode node answers
from whatever its blocks held. Other connectors do report the failed blocks. But vllm's scheduler
then assumes that the cache has one group, and the engine dies.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.connectors import (
    MOONCAKE_PULL,
    MOONCAKE_RECEIVER,
    KVConnector,
    MooncakeReceiver,
)
from dsv4_patch.patches._adapters.scheduler import (
    EngineCore,
    Request,
    Scheduler,
    StepOutputs,
    UpdateFromOutput,
    drop_reservation,
    is_waiting_for_kv,
    requeue_behind_loaded_requests,
)
from dsv4_patch.patches._evidence import NO_V4_MODEL
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._seams import HYBRID_CONNECTOR, SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import runs_v4, transfers_v4_kv
from dsv4_patch.patches.kv_cache._load_failures import failures, take_failures
from dsv4_patch.patches.kv_cache._scheduler_code import relies_on_each_scheduler

_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1"
_REPORT = "get_block_ids_with_load_errors"

patch = Patch(
    "failed-loads",
    symptom="after a failed KV transfer, a decode node answers from blocks that were never filled.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="vllm-ascend issue 17044",
    delete_when="the connectors report failures, and vllm handles them with several KV groups",
    affects=transfers_v4_kv,
    unsupported_if=(NO_V4_MODEL,),
)
patch.uses(f"{SCHEDULER}._handle_invalid_blocks", "invalid_block_ids")
# A failure's way from the transfer engine to the scheduler.
patch.relies_on(MOONCAKE_PULL, "if ret < 0:\n    ...\n    raise ...")
patch.relies_on(
    MOONCAKE_RECEIVER,
    "self._transfer_kv_cache_all_groups(...)",
    "self._transfer_kv_cache_groups(...)",
)
patch.relies_on(
    "vllm.v1.worker.kv_connector_model_runner_mixin | vllm.v1.worker.gpu.kv_connector",
    "kv_connector.get_block_ids_with_load_errors()",
    "self.kv_connector.get_block_ids_with_load_errors()",
)
relies_on_each_scheduler(
    patch,
    "update_from_output",
    "self._handle_invalid_blocks(kv_connector_output.invalid_block_ids, ...)",
)
patch.relies_on(f"{SCHEDULER}.update_from_output", "not self.recompute_kv_load_failures")
patch.relies_on(SCHEDULER, "request.request_id in self.failed_recving_kv_req_ids")
enforce_launch_rules(patch)
_UPDATE = patch.edits_instances("Scheduler", "update_from_output")
_HANDLE_INVALID_BLOCKS = patch.edits_instances("Scheduler", "_handle_invalid_blocks")


@patch.wraps(MOONCAKE_PULL, pinned=False)
def note_a_failure(
    pull: Callable[..., object], thread: MooncakeReceiver, task: dict[str, Any]
) -> object:
    """Records a failed pull before it is reported as done, so the scheduler hears of it in time."""
    try:
        return pull(thread, task)
    except Exception:
        if runs_v4(thread.vllm_config):
            failures.put(task["request_id"])
        raise


# No release's connector has a method of its own. One that got it would skip the base class's.
@patch.wraps(f"{HYBRID_CONNECTOR}:MooncakeConnector.{_REPORT}", pinned=False, optional=True)
@patch.wraps(f"{_CONNECTOR}.{_REPORT}", pinned=False)
def report_failures(report: Callable[..., set[int]], connector: KVConnector) -> set[str | int]:
    return report(connector) | take_failures()


@after_the_engine_starts(patch)
def handle_whole_requests(core: EngineCore) -> None:
    if not transfers_v4_kv(core.vllm_config):
        return
    scheduler = core.scheduler
    policy = scheduler.recompute_kv_load_failures
    to_recompute: set[str] = set()

    def follow_up(update: UpdateFromOutput, *args: Any) -> StepOutputs:
        try:
            return update(*args)
        finally:
            # `_handle_failures` may turn recomputing off, for one step only.
            scheduler.recompute_kv_load_failures = policy
            _let_loaded_requests_pass(scheduler, to_recompute)

    _UPDATE.wrap(scheduler, follow_up)
    _HANDLE_INVALID_BLOCKS.replace(scheduler, partial(_handle_failures, scheduler))


def _let_loaded_requests_pass(scheduler: Scheduler, to_recompute: set[str]) -> None:
    """Requeues each request that has given up its blocks after a failed load, and found no room.

    It would wait for the blocks of loaded requests, and they would wait behind it for ever.
    """
    for request_id in to_recompute - scheduler.failed_recving_kv_req_ids:
        request = scheduler.requests.get(request_id)
        if request and not request.num_computed_tokens and not is_waiting_for_kv(request):
            requeue_behind_loaded_requests(scheduler, request)
            # Or its next load would wait for ever for the blocks that are reserved for itself.
            drop_reservation(scheduler, request)
    to_recompute.clear()
    to_recompute.update(scheduler.failed_recving_kv_req_ids)


def _handle_failures(scheduler: Scheduler, failed: set[int | str], *_: Any) -> set[str]:
    """Handles failed block ids and request ids. Returns the requests to end with an error."""
    manager = scheduler.kv_cache_manager
    # Block 0 is the null block.
    failed_blocks = {each for each in failed if isinstance(each, int) and each}

    def blocks_of(request: Request) -> set[int]:
        return set(chain(*manager.get_block_ids(request.request_id)))

    affected = [
        request
        for request_id, request in scheduler.requests.items()
        if not request.is_finished()
        and (request_id in failed or failed_blocks & blocks_of(request))
    ]
    if failed_blocks:
        manager.evict_blocks(failed_blocks)
    for request in affected:
        if not is_waiting_for_kv(request):
            # It was loaded within a step, so it has computed from wrong KV and cached the result.
            manager.evict_blocks(blocks_of(request))
            # A step in flight may bring it another token, so it cannot start again.
            scheduler.recompute_kv_load_failures = False
    request_ids = {request.request_id for request in affected}
    outcome = "is computed here" if scheduler.recompute_kv_load_failures else "ends with an error"
    for each in request_ids:
        logger.error("dsv4-patch: the KV of request %s did not arrive, so it %s", each, outcome)
    if not scheduler.recompute_kv_load_failures:
        return request_ids
    for request in affected:
        # It cannot resume from a part of the prompt, since only the last window was sent.
        request.num_computed_tokens = 0
    scheduler.failed_recving_kv_req_ids |= request_ids
    return set()
