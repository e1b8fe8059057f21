"""Lets the steps in flight end before a prefix-cache reset preempts the running requests.

vllm preempts them at once, and then tries to throw away what those steps bring. It miscounts: a
token is lost, a rejection is charged to the resumed request, or an assertion stops the engine.
Releases that count rightly still throw away the prompt's logprobs, which the V1 runner sends once.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._seams import ENGINE_CORE, MODEL, after_the_engine_starts
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "forced-reset",
    symptom="a prefix-cache reset of running requests garbles their replies, or stops the engine.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="in part: vllm pull request 48245, in vllm-ascend 0.26.0rc1",
    delete_when="vllm waits for its steps in flight before a reset",
    affects=runs_v4,
    needed_with=MODEL,
)
patch.uses(f"{ENGINE_CORE}.reset_prefix_cache", "reset_running_requests")
patch.uses(f"{ENGINE_CORE}.step_with_batch_queue")


@after_the_engine_starts(patch)
def reset_between_steps(core: Any) -> None:
    if not runs_v4(core.vllm_config):
        return
    scheduler, step, reset = core.scheduler, core.step_fn, core.scheduler.reset_prefix_cache
    # Only the engine's caller can deliver outputs, so these are the results of its next steps.
    undelivered: deque[Any] = deque()

    def reset_prefix_cache(reset_running_requests: bool = False, *args: Any, **kwargs: Any) -> Any:
        if not reset_running_requests:
            return reset(False, *args, **kwargs)
        undelivered.extend(_end_steps_in_flight(core))
        running = list(scheduler.running)
        try:
            return reset(True, *args, **kwargs)
        finally:
            for request in running:
                # Before 0.22, vllm drops each one's next token, whether or not one is in flight.
                request.discard_latest_async_tokens = False
                # 0.13.0 would verify these after the prompt has been computed again.
                request.spec_token_ids = []

    scheduler.reset_prefix_cache = reset_prefix_cache
    core.step_fn = lambda: (undelivered.popleft(), False) if undelivered else step()


def _end_steps_in_flight(core: Any) -> Iterator[Any]:
    """Yields their outputs. An engine whose scheduler has no requests starts no new step."""
    core.scheduler.has_requests = lambda: False
    try:
        while core.batch_queue:
            if outputs := core.step_with_batch_queue()[0]:
                yield outputs
    finally:
        del core.scheduler.has_requests
