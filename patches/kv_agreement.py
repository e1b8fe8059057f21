"""Keeps an engine from using KV that was computed with other maths than its own.

A pool's keys get the engine's tag, through each request's cache salt. A prefill node's handoff gets
it too, and a decode node with another tag, or none, computes the prompt itself. All of it is done
at the engine core's edges, so it does not depend on the connector.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from dsv4_patch.cache.kv_exchange import PATCH_NAME, obstacles, tag_of, unseal
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._kv_guard import declare_kv_guard
from dsv4_patch.patches._seams import (
    CREATE_ENGINE_CONFIG,
    ENGINE_CORE,
    SCHEDULER,
    after_the_engine_starts,
)
from dsv4_patch.patches.frontend._body_reader import json_body
from dsv4_patch.patches.frontend._declaration import BEFORE_VALIDATION


def _exchanges_kv(config: Any) -> bool:
    has_connector = getattr(config.kv_transfer_config, "kv_connector", None)
    patches = current_overlay().patches if has_connector else ()
    return any(each.changes_kv and each.affects(config) for each in patches)


patch = Patch(
    PATCH_NAME,
    symptom="engines whose patches differ use each other's KV, and nothing says so.",
    releases={"vllm": ">=0.13.0"},
    upstream="none; it is part of the overlay",
    delete_when="no patch changes what the KV cache holds",
    affects=_exchanges_kv,
)
_RC3_PULL = (
    "vllm_ascend.distributed.mooncake_state_connector:"
    "KVCacheRecvingThread._transfer_kv_cache_groups"
)
patch.uses(f"{ENGINE_CORE}.preprocess_add_request", "request")
patch.uses("vllm.v1.engine:EngineCoreRequest.cache_salt")
patch.uses("vllm.v1.engine:EngineCoreOutput.kv_transfer_params")
patch.uses(f"{SCHEDULER}.add_request", "request")
patch.uses(f"{SCHEDULER}.update_from_output", "scheduler_output", "model_runner_output")
patch.uses(
    "vllm.distributed.kv_transfer.kv_connector.v1.base:"
    "KVConnectorBase_V1.get_num_new_matched_tokens",
    "request",
)
_attach_guard = declare_kv_guard(patch)


@patch.wraps(CREATE_ENGINE_CONFIG, pinned=False)
def check_the_connectors(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = create(*args, **kwargs)
    if _exchanges_kv(config) and tag_of(current_overlay(), config):
        for cause, cure in obstacles(vars(config.kv_transfer_config)):
            unchecked = current_overlay().settings.also_skipping([PATCH_NAME])
            raise Refusal(f"{cause}: {cure}. If all engines have the same patches, set {unchecked}")
    return config


@after_the_engine_starts(patch)
def guard_the_engine(core: Any) -> None:
    if _exchanges_kv(core.vllm_config):
        _attach_guard(core, tag_of(current_overlay(), core.vllm_config))


@patch.wraps(_RC3_PULL, pinned=False, optional=True)
def release_without_pulling(pull: Callable[..., None], thread: Any, task: dict[str, Any]) -> None:
    """0.13.0rc3's connector for V4 takes a pull of no blocks for an error. Later ones skip it."""
    if task["local_block_ids"]:
        pull(thread, task)


@patch.replaces(BEFORE_VALIDATION, pinned=False)
def unseal_on_arrival(check_media_type: Callable[..., Any]) -> Any:
    """The API server also acts on a handoff: it has the blocks of a rejected request released."""

    @wraps(check_media_type)
    async def validate_json_request(raw_request: Any) -> None:
        await check_media_type(raw_request)
        if _exchanges_kv(raw_request.app.state.vllm_config):
            body = await json_body(raw_request)
            if isinstance(body, dict) and isinstance(body.get("kv_transfer_params"), dict):
                unseal(body["kv_transfer_params"])

    return validate_json_request
