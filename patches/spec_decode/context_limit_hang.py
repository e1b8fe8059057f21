"""A decode step that max_model_len clips is rounded down to nothing, so the request never ends."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._base_image import SCHEDULER, base_image_patch

patch = base_image_patch(
    "context-limit-hang",
    symptom="with drafts, a request that reaches max_model_len never ends.",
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
