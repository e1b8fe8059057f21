"""Stops a server whose processes would not all run the same patches.

A process without the overlay checks nothing, so the others must notice that it says nothing.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.agreement import disagreement, patch_set
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.start_up import Refusal, logger
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._workers import ask_workers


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

patch.relies_on(
    "vllm.distributed.parallel_state:init_distributed_environment", "init_world_group(...)"
)
patch.relies_on("vllm.v1.engine.core:EngineCore.__init__", "self._initialize_kv_caches(...)")

_KEY = "dsv4-patch/{rank}"


@patch.wraps("vllm.distributed.parallel_state:init_world_group", pinned=False)
def publish(make_group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Publishes this rank's patches. Making the group then waits until every rank has done so."""
    import torch.distributed as dist

    _store().set(_KEY.format(rank=dist.get_rank()), _own_patch_set())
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

    if _is_patched(config):
        answers = ask_workers(engine, _own_patch_set)
        ranks = {f"rank {rank}": found for rank, found in answers.items()}
        _agree({"the engine": _own_patch_set(), **ranks})
    return initialise(engine, config)


def _own_patch_set() -> str:
    return patch_set(current_overlay())


def _store() -> Any:
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()


def _agree(patch_sets: dict[str, str | None]) -> None:
    if problem := disagreement(patch_sets):
        # Ray would report an exit without its message.
        logger.error("dsv4-patch: %s", problem)
        raise Refusal(problem)
