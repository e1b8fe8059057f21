"""0.13.0rc3 cuts a prompt only at whole blocks, so a limit of under one block leaves it nothing."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay.start_up import Refusal, logger
from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch

patch = rc3_patch(
    "small-chunks",
    symptom="with a chunk limit under 128 tokens, a longer prompt waits for ever.",
    upstream="0.20.2rc1 uses vllm's scheduler",
)
patch.assumes(f"{SCHEDULER}.schedule")


@patch.wraps(f"{SCHEDULER}Config.initialize_from_config")
def leave_room_for_a_block(initialise: Callable[..., Any], cls: Any, config: Any) -> Any:
    limits, block = initialise(cls, config), config.cache_config.block_size
    if limits.max_num_batched_tokens < min(block, config.model_config.max_model_len):
        raise Refusal(
            f"this release cuts V4's prompts only every {block} tokens, so "
            f"--max-num-batched-tokens must be at least {block}"
        )
    if 0 < limits.long_prefill_token_threshold < block:
        logger.warning("dsv4-patch: --long-prefill-token-threshold is raised to %d, a block", block)
        limits.long_prefill_token_threshold = block
    return limits
