"""Frees a request that is aborted during its load from the KV pool, once that load has ended.

vllm keeps such a request's blocks until the connector reports the load's end. The pool stops
asking its workers about the request, so that report never comes and the blocks leak. Older pools
report a save instead, and the blocks are reused while the load still writes to them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.connectors import POOL, await_loads
from dsv4_patch.patches._adapters.scheduler import EngineCore, Request
from dsv4_patch.patches._evidence import NO_V4_MODEL
from dsv4_patch.patches._seams import SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import transfers_v4_kv
from dsv4_patch.patches.kv_cache._pool_evidence import NO_HYBRID_POOL
from dsv4_patch.patches.kv_cache._scheduler_code import relies_on_each_scheduler

Result = TypeVar("Result")

patch = Patch(
    "aborted-pool-loads",
    symptom="a request that is aborted during its load from the KV pool leaks its blocks.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="0.35.0rc1 goes on asking about such a request",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=transfers_v4_kv,
    unsupported_if=(NO_V4_MODEL, NO_HYBRID_POOL),
)
relies_on_each_scheduler(
    patch, "finish_requests", "self._free_request(request, delay_free_blocks=delay_free_blocks)"
)
patch.relies_on(SCHEDULER, "(...).build_connector_meta(scheduler_output)")
patch.relies_on(
    f"{POOL}.pool_worker",
    "meta.loading_req_ids",
    "self.kv_recv_thread.get_and_clear_finished_requests()",
)
_FREE_REQUEST = patch.edits_instances("Scheduler", "_free_request")
_BUILD_METADATA = patch.edits_instances("KVConnector", "build_connector_meta")


@after_the_engine_starts(patch)
def keep_asking(core: EngineCore) -> None:
    if not transfers_v4_kv(core.vllm_config):
        return
    aborted: set[str] = set()

    def note_an_abort(
        free: Callable[..., Result], request: Request, *args: Any, **kwargs: Any
    ) -> Result:
        if kwargs.get("delay_free_blocks"):
            aborted.add(request.request_id)
        return free(request, *args, **kwargs)

    def add_the_aborted(build: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        metadata = build(*args, **kwargs)
        if aborted:
            aborted.intersection_update(core.scheduler.requests)
            await_loads(metadata, aborted)
        return metadata

    _FREE_REQUEST.wrap(core.scheduler, note_an_abort)
    _BUILD_METADATA.wrap(core.scheduler.connector, add_the_aborted)
