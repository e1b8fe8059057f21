"""Declares where the prefix cache enters the engine core and the workers."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.cache.copies import copies_for
from dsv4_patch.overlay import Patch
from dsv4_patch.patches._seams import RUNNER, after_the_engine_starts


def hook_prefix_cache(
    patch: Patch, is_wanted: Callable[[Any], bool], attach: Callable[[Any], object]
) -> None:
    @after_the_engine_starts(patch)
    def take_over(core: Any) -> None:
        if is_wanted(core.vllm_config):
            attach(core.scheduler)

    @patch.wraps(f"{RUNNER}._update_states", optional=True)
    def copy_first(update: Callable[..., Any], runner: Any, step: Any) -> Any:
        if copies := copies_for(step):
            from dsv4_patch.patches.kv_cache._device_copies import make_copies

            make_copies(runner, copies)
        return update(runner, step)
