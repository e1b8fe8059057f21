"""Has a decode node of 0.13.0rc3 deliver and count the token that the prefill node sampled.

It appends that token to the prompt, and puts it before the first output. The token is not counted
against max_tokens, and is forgotten if the request ends in its first step.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch

patch = rc3_patch(
    "first-token",
    symptom="a decode node drops a short reply's first token, and goes one past max_tokens.",
    upstream="from 0.20.2rc1 the decode node samples the first token",
)


@patch.wraps(f"{SCHEDULER}.add_request")
def count_it(add: Callable[..., None], scheduler: Any, request: Any) -> None:
    prompt_length = request.num_prompt_tokens
    add(scheduler, request)
    if request.num_prompt_tokens > prompt_length and request.max_tokens > 1:
        request.max_tokens -= 1


@patch.wraps(f"{SCHEDULER}.update_from_output")
@patch.wraps(f"{RC3_MARKER}:AsyncKVStateScheduler.update_from_output")
def deliver_it(update: Callable[..., Any], scheduler: Any, *args: Any) -> Any:
    undelivered = {
        name: scheduler.requests[name]
        for tokens in scheduler.request_first_token.values()
        for name in tokens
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
