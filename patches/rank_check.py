"""Stops a server whose processes would not all run the same patches.

A process without the overlay checks nothing, so the others must notice that it says nothing.
"""

import sys
from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.agreement import disagreement, patch_set
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.start_up import Refusal, logger
from dsv4_patch.patches._adapters.config import VllmConfig


def _is_patched(config: VllmConfig) -> bool:
    return current_overlay().changes_workers(config)


patch = Patch(
    "rank-check",
    symptom="ranks with different patches compute different things, and nothing says so.",
    releases={"vllm": ">=0.13.0"},
    upstream="none; it is part of the overlay",
    delete_when="never",
    affects=_is_patched,
)

_KEY = "dsv4-patch/{rank}"


@patch.wraps("vllm.distributed.parallel_state:init_world_group", pinned=False)
def publish(make_group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Publishes this rank's patches. Making the group then waits until every rank has done so."""
    import torch.distributed as dist

    _store().set(_KEY.format(rank=dist.get_rank()), patch_set(current_overlay()))
    return make_group(*args, **kwargs)


@patch.wraps_actor_method("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device")
def compare_with_other_ranks(init_device: Callable[..., Any], worker: Any) -> Any:
    """Compares all ranks, data-parallel ones included, before any weights load."""
    import torch.distributed as dist

    result = init_device(worker)
    if _is_patched(worker.vllm_config) and dist.is_initialized():
        store = _store()
        keys = {f"rank {rank}": _KEY.format(rank=rank) for rank in range(dist.get_world_size())}
        _agree(
            {
                name: store.get(key).decode() if store.check([key]) else None
                for name, key in keys.items()
            }
        )
    return result


@patch.wraps_actor_method("vllm.v1.engine.core:EngineCore._initialize_kv_caches")
def compare_with_the_engine(initialise: Callable[..., Any], engine: Any, config: VllmConfig) -> Any:
    """Compares the engine with its workers, which covers the case that no worker is patched."""

    # A local function is pickled by value, so it runs even where the overlay is not installed.
    def ask(worker: Any) -> tuple[int, str | None]:
        process = sys.modules.get("dsv4_patch.overlay.process")
        agreement = sys.modules.get("dsv4_patch.overlay.agreement")
        found = agreement.patch_set(process.current_overlay()) if process and agreement else None
        return worker.rank, found

    if _is_patched(config):
        answers = engine.model_executor.collective_rpc(ask)
        ranks = {f"rank {rank}": found for rank, found in answers}
        _agree({"the engine": patch_set(current_overlay()), **ranks})
    return initialise(engine, config)


def _store() -> Any:
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()


def _agree(patch_sets: dict[str, str | None]) -> None:
    if problem := disagreement(patch_sets):
        # Ray would report an exit without its message.
        logger.error("dsv4-patch: %s", problem)
        raise Refusal(problem)
