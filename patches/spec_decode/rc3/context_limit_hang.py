"""Trims a request's speculative tokens so that its step ends within max_model_len.

When the limit clips a decode step, 0.13.0rc3 rounds the step down to no tokens, and the request
never ends. A decode node's first step is not clipped at all, and overruns the runner's buffers.
"""

from collections.abc import Callable

from dsv4_patch.patches._adapters.scheduler import Request, SchedulerOutput
from dsv4_patch.patches.kv_cache.rc3._upstream import KVStateScheduler
from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch

patch = rc3_patch(
    "context-limit-hang",
    symptom="a request that reaches max_model_len never ends, or stops a decode node.",
    upstream="0.20.2rc1 uses vllm's scheduler",
)


@patch.wraps(f"{SCHEDULER}.schedule")
def trim_speculative_tokens(
    schedule: Callable[..., SchedulerOutput], scheduler: KVStateScheduler
) -> SchedulerOutput:
    last = scheduler.max_model_len - 1
    for request in scheduler.running:
        if tokens := request.spec_token_ids:
            room = last - request.num_tokens - request.num_output_placeholders
            if room < len(tokens):
                request.spec_token_ids = tokens[: max(0, room)]
    return schedule(scheduler)


@patch.wraps(f"{SCHEDULER}.add_request")
def admit_within_the_limit(
    add: Callable[..., None], scheduler: KVStateScheduler, request: Request
) -> None:
    """Keeps what a decode node adds to a new request within the limit.

    The node appends the prefill node's token to the prompt, and pads it with speculative tokens.
    """
    last = scheduler.max_model_len - 1
    if scheduler.is_kv_consumer and request.num_tokens >= last:
        # No token can follow the appended one, so this node computes the prompt itself.
        request.kv_transfer_params = None
    add(scheduler, request)
    del request.spec_token_ids[max(0, last - request.num_tokens) :]
