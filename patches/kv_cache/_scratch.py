"""Small KV cache managers and schedulers for trials at start-up, made like an engine's own.

They have the engine's classes and KV cache groups, but a pool of their own, and no connector, event
publisher or statistics. No worker hears of them.
"""

import inspect
from collections.abc import Sequence
from copy import copy
from typing import Any, TypeVar

from dsv4_patch.patches._adapters.kv_cache import BlockIds, KVCacheConfig, KVCacheManager
from dsv4_patch.patches._adapters.scheduler import (
    EngineCore,
    ModelRunnerOutput,
    Request,
    Scheduler,
    SchedulerOutput,
)

Value = TypeVar("Value")


def scratch_manager(core: EngineCore, tokens: int) -> KVCacheManager:
    """Returns a KV cache manager that holds this many tokens without evicting any."""
    live, parallel = core.scheduler.kv_cache_manager, core.vllm_config.parallel_config
    plan = _small_plan(core.scheduler, tokens)
    # A drafter's group would make hits shorter, and on some builds it prevents them.
    plan.kv_cache_groups = [_changed(each, is_eagle_group=False) for each in plan.kv_cache_groups]
    return _construct(
        type(live),
        kv_cache_config=plan,
        max_model_len=2 * tokens,
        enable_caching=live.enable_caching,
        hash_block_size=live.block_pool.hash_block_size,
        scheduler_block_size=core.scheduler.block_size,
        dcp_world_size=parallel.decode_context_parallel_size,
        pcp_world_size=parallel.prefill_context_parallel_size,
    )


def scratch_scheduler(core: EngineCore, tokens: int) -> Scheduler:
    """Returns a scheduler that holds this many tokens, and computes any prompt in one step."""
    live, config = core.scheduler, core.vllm_config
    limits = _changed(
        config.scheduler_config,
        max_num_batched_tokens=tokens,
        max_num_scheduled_tokens=tokens,
        long_prefill_token_threshold=0,
    )
    small = _changed(
        config,
        model_config=_changed(config.model_config, max_model_len=tokens),
        scheduler_config=limits,
        kv_transfer_config=None,
        kv_events_config=None,
        ec_transfer_config=None,
        ec_events_config=None,
    )
    scheduler_class: Any = type(live)
    scheduler: Scheduler = scheduler_class(
        vllm_config=small,
        kv_cache_config=_small_plan(live, tokens),
        structured_output_manager=live.structured_output_manager,
        block_size=live.block_size,
        hash_block_size=live.kv_cache_manager.block_pool.hash_block_size,
    )
    return scheduler


def scratch_request(core: EngineCore, name: str, prompt: Sequence[int]) -> Request:
    """Returns a request that ends after two tokens of reply."""
    from vllm import SamplingParams
    from vllm.v1.request import Request as VllmRequest

    request: Request = VllmRequest(
        request_id=f"dsv4-patch-{name}",
        prompt_token_ids=list(prompt),
        sampling_params=SamplingParams(max_tokens=2, ignore_eos=True),
        pooling_params=None,
        block_hasher=core.request_block_hasher,
    )
    return request


def allocate(manager: KVCacheManager, request: Request, tokens: int) -> BlockIds:
    """Gives the request blocks for this many more tokens, and returns its block tables."""
    if manager.allocate_slots(request, tokens) is None:
        raise RuntimeError(f"a KV cache that was made for them has no room for {tokens} tokens")
    return manager.get_block_ids(request.request_id)


def look_up(manager: KVCacheManager, request: Request) -> tuple[BlockIds, int]:
    """Returns the block tables and the length of the request's prefix hit."""
    blocks, length = manager.get_computed_blocks(request)[:2]
    return blocks.get_block_ids(), length


def one_token_each(step: SchedulerOutput) -> ModelRunnerOutput:
    """Returns the output of a step in which each request samples a token and accepts no draft."""
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

    names = list(step.num_scheduled_tokens)
    output: ModelRunnerOutput = _changed(
        EMPTY_MODEL_RUNNER_OUTPUT,
        req_ids=names,
        req_id_to_index={name: index for index, name in enumerate(names)},
        sampled_token_ids=[[0] for _ in names],
    )
    return output


def _small_plan(live: Scheduler, tokens: int) -> KVCacheConfig:
    managers = live.kv_cache_manager.coordinator.single_type_managers
    # The spare blocks are for the null block, partly filled blocks and their copies.
    blocks = sum(tokens // each.block_size + 8 for each in managers)
    return _changed(live.kv_cache_config, num_blocks=blocks)


def _changed(original: Value, **fields: object) -> Value:
    """Returns a shallow copy, with those of the fields that this release has.

    `dataclasses.replace` would run vllm's checks again, and log.
    """
    changed = copy(original)
    for name, value in fields.items():
        if hasattr(changed, name):
            object.__setattr__(changed, name, value)
    return changed


def _construct(cls: type[Value], **arguments: object) -> Value:
    """Passes only those arguments that this release's class takes."""
    taken = inspect.signature(cls).parameters
    return cls(**{name: value for name, value in arguments.items() if name in taken})
