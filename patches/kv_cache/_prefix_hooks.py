"""Installs the prefix cache in an engine core, and has its workers make the copies."""

from collections.abc import Callable
from typing import Any, TypeVar

from dsv4_patch.cache.copies import Copy, copies_for
from dsv4_patch.cache.prefix_index import ALIGNMENT
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.scheduler import EngineCore, SchedulerOutput
from dsv4_patch.patches._seams import RUNNER, after_the_engine_starts
from dsv4_patch.patches.kv_cache._prefix_declaration import wants_prefix_hits
from dsv4_patch.patches.kv_cache._prefix_edits import PrefixCacheEdits

Runner = TypeVar("Runner")

EXECUTE_MODEL = f"{RUNNER}.execute_model"


def hook_prefix_cache(
    patch: Patch,
    attach: Callable[[Any, PrefixCacheEdits], object],
    make_copy: Callable[[Runner, Copy], None],
) -> PrefixCacheEdits:
    """Has the patch install a prefix cache in each V4 engine that caches prefixes.

    `attach` is given the engine's scheduler, whose class depends on the release. `make_copy` runs
    in the workers, for each copy that the cache has attached to a step.
    """
    edits = PrefixCacheEdits(patch)

    @after_the_engine_starts(patch)
    def attach_to_the_engine(core: EngineCore) -> None:
        if wants_prefix_hits(core.vllm_config):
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
