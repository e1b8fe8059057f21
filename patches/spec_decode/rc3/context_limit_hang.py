"""A decode step that max_model_len clips is rounded down to nothing, so the request never ends.

A decode node's first step is not clipped at all, and runs past the end of the runner's buffers.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch

patch = rc3_patch(
    "context-limit-hang",
    symptom="a request that reaches max_model_len never ends, or stops a decode node.",
    upstream="0.20.2rc1 uses vllm's scheduler",
)


@patch.wraps(f"{SCHEDULER}.schedule")
def trim_drafts(schedule: Callable[..., Any], scheduler: Any) -> Any:
    last = scheduler.max_model_len - 1
    for request in scheduler.running:
        if drafts := request.spec_token_ids:
            room = last - request.num_tokens - request.num_output_placeholders
            if room < len(drafts):
                request.spec_token_ids = drafts[: max(0, room)]
    return schedule(scheduler)


@patch.wraps(f"{SCHEDULER}.add_request")
def admit_within_the_limit(add: Callable[..., None], scheduler: Any, request: Any) -> None:
    """A decode node appends the prefill node's token to the prompt, and pads it with drafts."""
    last = scheduler.max_model_len - 1
    if scheduler.is_kv_consumer and request.num_tokens >= last:
        # No token can follow the appended one, so this node computes the prompt itself.
        request.kv_transfer_params = None
    add(scheduler, request)
    del request.spec_token_ids[max(0, last - request.num_tokens) :]
