"""Declares everything that the prefix cache changes in an engine core and in its workers."""

from collections.abc import Callable
from typing import Any, TypeVar

from dsv4_patch.cache.copies import Copy, copies_for
from dsv4_patch.cache.prefix_index import ALIGNMENT
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.scheduler import EngineCore, SchedulerOutput
from dsv4_patch.patches._seams import RUNNER, after_the_engine_starts

Runner = TypeVar("Runner")

EXECUTE_MODEL = f"{RUNNER}.execute_model"


class PrefixCacheEdits:
    """The attributes that a prefix cache replaces on the live objects of its engine."""

    def __init__(self, patch: Patch) -> None:
        edit = patch.edits_instances
        self.schedule = edit("Scheduler", "schedule")
        self.allocate_slots = edit("KVCacheManager", "allocate_slots")
        self.free = edit("KVCacheManager", "free")
        self.reset_prefix_cache = edit("KVCacheManager", "reset_prefix_cache")
        # vllm has this from 0.26.0 on, for its prefill statistics.
        self.estimate_cached_tokens = edit(
            "KVCacheManager", "estimate_cached_tokens", optional=True
        )
        self.find_longest_cache_hit = edit("KVCacheCoordinator", "find_longest_cache_hit")
        self.cache_blocks = edit("KVCacheCoordinator", "cache_blocks")
        self.free_block_queue = edit("BlockPool", "free_block_queue")


def hook_prefix_cache(
    patch: Patch,
    is_wanted: Callable[[VllmConfig], bool],
    attach: Callable[[Any, PrefixCacheEdits], object],
    make_copy: Callable[[Runner, Copy], None],
) -> PrefixCacheEdits:
    """Has the patch install a prefix cache in each engine that `is_wanted`.

    `attach` is given the engine's scheduler, whose class depends on the release. `make_copy` runs
    in the workers, for each copy that the cache has attached to a step.
    """
    edits = PrefixCacheEdits(patch)

    @after_the_engine_starts(patch)
    def attach_to_the_engine(core: EngineCore) -> None:
        if is_wanted(core.vllm_config):
            attach(core.scheduler, edits)
            logger.info("dsv4-patch: prefix hits come in steps of %d tokens", ALIGNMENT)

    # Every worker class uses this runner, and calls it even in a step with no tokens. Deeper in
    # the runner, the step may be a copy that has lost what the cache attached.
    @patch.wraps(EXECUTE_MODEL, pinned=False, optional=True)
    def copy_before_the_step(
        execute: Callable[..., object],
        runner: Runner,
        step: SchedulerOutput,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        if copies := copies_for(step):
            import torch

            with torch.inference_mode():
                for copy in copies:
                    make_copy(runner, copy)
        return execute(runner, step, *args, **kwargs)

    return edits
