"""Keeps a prefill chunk at least one block long, since 0.13.0rc3 cuts prompts only at blocks."""

from collections.abc import Callable

from dsv4_patch.patches._adapters.config import SchedulerConfig, VllmConfig
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch

patch = rc3_patch(
    "small-chunks",
    symptom="with a chunk limit under 128 tokens, a longer prompt waits for ever.",
    upstream="0.20.2rc1 uses vllm's scheduler",
)
patch.assumes(f"{SCHEDULER}.schedule")
enforce_launch_rules(patch)


@patch.wraps(f"{SCHEDULER}Config.initialize_from_config")
def raise_the_threshold(
    initialise: Callable[..., SchedulerConfig], cls: type, config: VllmConfig
) -> SchedulerConfig:
    """The launch rules log this change, and refuse a --max-num-batched-tokens that is too low."""
    limits, block = initialise(cls, config), config.cache_config.block_size
    if 0 < limits.long_prefill_token_threshold < block:
        limits.long_prefill_token_threshold = block
    return limits
