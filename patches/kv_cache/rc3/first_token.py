"""Has a decode node of 0.13.0rc3 deliver and count the token that the prefill node sampled.

The decode node appends that token to the prompt, and puts it before its own first output. But it
does not count the token against max_tokens, and forgets it if the request ends in its first step.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches._adapters.scheduler import Request, StepOutputs
from dsv4_patch.patches.kv_cache.rc3._upstream import KVStateScheduler
from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch

patch = rc3_patch(
    "first-token",
    symptom="a decode node drops a short reply's first token, and goes one past max_tokens.",
    upstream="from 0.20.2rc1 the decode node samples the first token",
)


@patch.wraps(f"{SCHEDULER}.add_request")
def count_first_token(
    add: Callable[..., None], scheduler: KVStateScheduler, request: Request
) -> None:
    prompt_length = request.num_prompt_tokens
    add(scheduler, request)
    if request.num_prompt_tokens > prompt_length and request.max_tokens > 1:
        request.max_tokens -= 1


@patch.wraps(f"{SCHEDULER}.update_from_output")
@patch.wraps(f"{RC3_MARKER}:AsyncKVStateScheduler.update_from_output")
def deliver_first_token(
    update: Callable[..., StepOutputs], scheduler: KVStateScheduler, *args: Any
) -> StepOutputs:
    undelivered = {
        request_id: scheduler.requests[request_id]
        for tokens in scheduler.request_first_token.values()
        for request_id in tokens
    }
    outputs = update(scheduler, *args)
    for batch in outputs.values() if undelivered else ():
        for output in batch.outputs:
            if request := undelivered.get(output.request_id):
                if output.request_id not in scheduler.requests:
                    output.new_token_ids.insert(0, request.prompt_token_ids[-1])
                # With max_tokens=1 a step still has to run, since that is what ends a request.
                del output.new_token_ids[request.sampling_params.max_tokens :]
    return outputs
