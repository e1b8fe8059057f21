"""Mends two faults of the scheduler that `recompute_scheduler_enable` gives a decode node.

- It pads each new request with placeholder draft tokens. After a prefix hit that no pull follows,
  it schedules them as prompt tokens, and the first token is sampled from a placeholder.
- When memory runs out, it sends a request back to the proxy, and never forgets it.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, NeverMentions, has
from dsv4_patch.patches._adapters.connectors import is_pulled
from dsv4_patch.patches._adapters.scheduler import (
    EngineCore,
    Request,
    SchedulerOutput,
    abort,
    sent_back,
)
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches._seams import ENGINE_CORE, after_the_engine_starts
from dsv4_patch.patches._servers import transfers_v4_kv

_MODULE = "vllm_ascend.core.recompute_scheduler"

patch = Patch(
    "recompute-scheduler",
    symptom="a decode node samples a wrong token after a prefix hit, and leaks host memory.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.25.1rc1"},
    upstream="0.25.1rc1's RecomputeScheduler has neither fault",
    delete_when="no release before 0.25.1rc1 is supported",
    affects=transfers_v4_kv,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(
        Evidence("V4 here always gets another scheduler", *RC3_MODEL.conditions),
        Evidence(
            "its recompute scheduler ends each request that it sends back, and pads no new one",
            has(_MODULE, "self._finish_recomputed_request(...)"),
            NeverMentions(_MODULE, "is_mtp_kv_consumer"),
        ),
    ),
)
patch.relies_on(ENGINE_CORE, "self.scheduler.schedule(...)")
patch.relies_on(_MODULE, "self.kv_cache_manager.get_computed_blocks(request, ...)")
patch.relies_on(_MODULE, "recomputed_reqs.append(...)")
_LOOK_UP = patch.edits_instances("KVCacheManager", "get_computed_blocks")
_SCHEDULE = patch.edits_instances("Scheduler", "schedule")


@after_the_engine_starts(patch)
def mend(core: EngineCore) -> None:
    def forget_those_sent_back(
        schedule: Callable[..., SchedulerOutput], *args: Any, **kwargs: Any
    ) -> SchedulerOutput:
        step = schedule(*args, **kwargs)
        if request_ids := sent_back(step):
            abort(core.scheduler, request_ids)
        return step

    if transfers_v4_kv(core.vllm_config):
        _LOOK_UP.wrap(core.scheduler.kv_cache_manager, _unpad_after_a_hit)
        _SCHEDULE.wrap(core.scheduler, forget_those_sent_back)


def _unpad_after_a_hit(
    look_up: Callable[..., tuple[Any, ...]], request: Request, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    found = look_up(request, *args, **kwargs)
    if found[1] and not is_pulled(request.kv_transfer_params):
        request.spec_token_ids = []
    return found
