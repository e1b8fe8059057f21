"""Keeps an engine from using KV that an engine with other patches has computed.

An engine's tag names its patches that change KV values. The tag goes into each request's cache
salt, and so into a KV pool's keys. It also goes into a prefill node's handoff, and a decode node
with another tag, or none, computes the prompt itself. So does one that wrote another prompt. All of
this happens where requests enter and leave the engine core, so it does not depend on the connector.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.cache.kv_exchange import tag_of, unseal
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.scheduler import EngineCore
from dsv4_patch.patches._adapters.serving import HttpRequest
from dsv4_patch.patches._kv_guard import declare_kv_guard
from dsv4_patch.patches._launch_rules import enforce_launch_rules
from dsv4_patch.patches._seams import ENGINE_CORE, SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import has_kv_connector
from dsv4_patch.patches.frontend._body_reader import json_body
from dsv4_patch.patches.frontend._hooks import before_validation


def _exchanges_kv(config: VllmConfig) -> bool:
    patches = current_overlay().patches if has_kv_connector(config) else ()
    return any(each.changes_kv and each.affects(config) for each in patches)


patch = Patch(
    "kv-agreement",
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
# The engine must call what the guard wraps, and the salt must reach the block hashes.
patch.relies_on("vllm.v1.engine.core:EngineCoreProc", "self.preprocess_add_request(...)")
patch.relies_on(f"{ENGINE_CORE}.add_request", "self.scheduler.add_request(request)")
patch.relies_on(ENGINE_CORE, "self.scheduler.update_from_output(...)")
patch.relies_on(SCHEDULER, "self.connector.get_num_new_matched_tokens(request, ...)")
patch.relies_on("vllm.v1.request:Request", "cls(..., cache_salt=request.cache_salt)")
patch.relies_on("vllm.v1.core.kv_cache_utils:generate_block_hash_extra_keys", "request.cache_salt")
_attach_guard = declare_kv_guard(patch)
enforce_launch_rules(patch)


@after_the_engine_starts(patch)
def guard_the_engine(core: EngineCore) -> None:
    if _exchanges_kv(core.vllm_config):
        _attach_guard(core, tag_of(current_overlay(), core.vllm_config))


@patch.wraps(_RC3_PULL, pinned=False, optional=True)
def release_without_pulling(
    pull: Callable[..., None], thread: object, task: dict[str, Any]
) -> None:
    """0.13.0rc3's connector for V4 treats a pull of no blocks as an error. Later ones skip it."""
    if task["local_block_ids"]:
        pull(thread, task)


@before_validation(patch)
async def unseal_on_arrival(raw_request: HttpRequest) -> None:
    """The API server also reads a handoff, in order to release the blocks of a rejected request."""
    if _exchanges_kv(raw_request.app.state.vllm_config):
        body = await json_body(raw_request)
        if isinstance(body, dict) and isinstance(body.get("kv_transfer_params"), dict):
            unseal(body["kv_transfer_params"])
