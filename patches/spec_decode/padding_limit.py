"""Admits a request without padding when the padding would reach max_model_len.

A request with one token left to compute is padded with speculative tokens, so that the step can
replay its graph. If the padding ends at the limit, the next step has -1 tokens and the engine dies.
If it ends past the limit, the request waits and blocks the queue, on some schedulers for ever.
"""

from collections import defaultdict
from collections.abc import Callable

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.patches._adapters.scheduler import (
    CHECK_WAITING_REQUEST,
    SELECT_WAITING_QUEUE,
    EngineCore,
    Request,
    RequestQueue,
    Scheduler,
    checks_each_waiting_request,
    has_dynamic_speculation,
)
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches._seams import SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import drafts_for_v4
from dsv4_patch.patches.kv_cache._scheduler_code import source_has, upstream_classes

patch = Patch(
    "padding-limit",
    symptom="with a drafter, a prompt that ends near max_model_len stops the engine or its queue.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="vllm pull request 53962, in 0.29.0; 0.35.0rc1's DyntraLB scheduler still lacks it",
    delete_when="every scheduler of every supported release has that fix",
    affects=drafts_for_v4,
    unsupported_if=(NO_V4_MODEL,),
    # On that release, context-limit-hang does this.
    not_needed_if=(RC3_MODEL,),
)
_ADMISSIONS = (f"self.{CHECK_WAITING_REQUEST}(request)", f"self.{SELECT_WAITING_QUEUE}()")
patch.relies_on(f"{SCHEDULER}.schedule", *_ADMISSIONS)
# The edits are to the instance, since vllm-ascend has several copies of the scheduler's loop.
_CHECK_REQUEST = patch.edits_instances("Scheduler", CHECK_WAITING_REQUEST)
_SELECT_QUEUE = patch.edits_instances("Scheduler", SELECT_WAITING_QUEUE)


@after_the_engine_starts(patch)
def watch_admissions(core: EngineCore) -> None:
    scheduler = core.scheduler
    # With dynamic speculation, the scheduler pads nothing.
    if not drafts_for_v4(core.vllm_config) or has_dynamic_speculation(scheduler):
        return
    set_padding_for = _padding_switch(scheduler)

    def before_checking(check: Callable[[Request], object], request: Request) -> object:
        set_padding_for(request)
        return check(request)

    def after_selecting(select: Callable[[], RequestQueue | None]) -> RequestQueue | None:
        if queue := select():
            set_padding_for(queue.peek_request())
        return queue

    if checks_each_waiting_request(scheduler):
        _CHECK_REQUEST.wrap(scheduler, before_checking)
    else:
        _SELECT_QUEUE.wrap(scheduler, after_selecting)


@patch.checks_effect(Moment.ENGINE_STARTED)
def check_each_loop(core: EngineCore) -> str | None:
    """Each copy of the loop that pads must call this patch, and heed its switch."""
    for loop in (f"{name}.schedule" for name in upstream_classes(core)):
        if not source_has(loop, "1 + self.num_spec_tokens"):
            continue
        if not source_has(loop, *_ADMISSIONS):
            return f"{loop} pads requests, and admits them in another way"
        if not source_has(loop, "self.dynamic_sd_lookup is None"):
            return f"{loop} pads requests even under dynamic speculation"
    return None


def _padding_switch(scheduler: Scheduler) -> Callable[[Request], None]:
    """Returns a function that turns padding on or off for the request that is admitted next."""
    spec_tokens = scheduler.num_spec_tokens
    # Dynamic speculation with the same count for every batch size only turns the padding off.
    constant_counts: dict[int, int] = defaultdict(lambda: spec_tokens)

    def set_padding_for(request: Request) -> None:
        has_room = request.num_tokens + spec_tokens < scheduler.max_model_len
        scheduler.dynamic_sd_lookup = None if has_room else constant_counts
        if not has_room:
            # Before 0.25.1rc1, the recompute scheduler has padded the request on its arrival.
            request.spec_token_ids = []

    return set_padding_for
