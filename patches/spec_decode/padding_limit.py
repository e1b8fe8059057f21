"""Admits a request without padding when the padding would reach max_model_len.

A request with one token left to compute is padded with drafts, so that the step stays in its graph.
If the padding ends at the limit, the next step has -1 tokens and the engine dies. If it ends past
the limit, the request waits, and holds up the queue behind it: on some schedulers for ever.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches._seams import MODEL, SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import drafts_for_v4

# Every scheduler of vllm's and of vllm-ascend's calls one of these for each waiting request.
_CHECK_REQUEST = "_handle_blocked_waiting_request"
_SELECT_QUEUE = "_select_waiting_queue_for_scheduling"

patch = Patch(
    "padding-limit",
    symptom="with drafts, a prompt that ends near max_model_len stops the engine, or its queue.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="vllm pull request 53962, in 0.29.0; 0.35.0rc1's DyntraLB scheduler still lacks it",
    delete_when="every scheduler of every supported release has that fix",
    affects=drafts_for_v4,
    needed_with=MODEL,
    # There, context-limit-hang does this.
    not_needed_with=RC3_MARKER,
)
patch.uses(f"{SCHEDULER}.{_CHECK_REQUEST} | {SCHEDULER}.{_SELECT_QUEUE}")


@after_the_engine_starts(patch)
def watch_admissions(core: Any) -> None:
    """The instance, since vllm-ascend has several copies of the scheduler's loop."""
    scheduler = core.scheduler
    # With a schedule of draft counts nothing is padded.
    if not drafts_for_v4(core.vllm_config) or getattr(scheduler, "dynamic_sd_lookup", None):
        return
    decide = _padding_switch(scheduler)
    if check := getattr(scheduler, _CHECK_REQUEST, None):

        def check_request(request: Any) -> Any:
            decide(request)
            return check(request)

        setattr(scheduler, _CHECK_REQUEST, check_request)
    else:
        select = getattr(scheduler, _SELECT_QUEUE)

        def select_queue() -> Any:
            if queue := select():
                decide(queue.peek_request())
            return queue

        setattr(scheduler, _SELECT_QUEUE, select_queue)


def _padding_switch(scheduler: Any) -> Callable[[Any], None]:
    """Returns a function that turns padding on or off, for the request that is next admitted."""
    drafts = scheduler.num_spec_tokens
    # A schedule that gives every batch size the usual count changes nothing but the padding.
    constant_schedule: dict[int, int] = defaultdict(lambda: drafts)

    def decide(request: Any) -> None:
        has_room = request.num_tokens + drafts < scheduler.max_model_len
        scheduler.dynamic_sd_lookup = None if has_room else constant_schedule
        if not has_room:
            # Before 0.25.1rc1, the recompute scheduler pads a request as it arrives.
            request.spec_token_ids = []

    return decide
