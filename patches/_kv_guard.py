"""Tags the KV that an engine core gives out, and keeps the core from loading KV with another tag.

A *handoff* is the `kv_transfer_params` that a prefill node returns for a decode node. It also has
a digest of the prompt, because a connector loads blocks by their position alone.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeVar

from dsv4_patch.cache.kv_exchange import (
    foreign_tag,
    is_for_another_prompt,
    prompt_digest,
    salted,
    seal,
    unseal,
)
from dsv4_patch.chat.protocol import THINK_CLOSE_ID, THINK_OPEN_ID
from dsv4_patch.chat.waiting_grammar import last_think_tag
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.connectors import first_token
from dsv4_patch.patches._adapters.grammars import waits_for_reasoning
from dsv4_patch.patches._adapters.scheduler import (
    EngineCore,
    EngineCoreRequest,
    ModelRunnerOutput,
    Request,
    Scheduler,
    SchedulerOutput,
    StepOutputs,
    UpdateFromOutput,
)
from dsv4_patch.patches.kv_cache._notices import drop_stale_loads

Result = TypeVar("Result")
# The attribute of a request that holds its prompt's digest. A connector may edit the prompt later.
_DIGEST = "dsv4_prompt_digest"


def declare_kv_guard(patch: Patch) -> Callable[[EngineCore, str], None]:
    """Declares the guard's edits. Returns a function that guards an engine core with a tag.

    The edits are to instances, since vllm-ascend and the user choose their classes.
    """
    preprocess = patch.edits_instances("EngineCore", "preprocess_add_request")
    # vllm has this from 0.35.0 on.
    hash_config = patch.edits_instances("EngineCore", "prefix_hash_config", optional=True)
    add_request = patch.edits_instances("Scheduler", "add_request")
    update = patch.edits_instances("Scheduler", "update_from_output")
    look_up = patch.edits_instances("KVConnector", "get_num_new_matched_tokens")

    def attach(core: EngineCore, tag: str) -> None:
        guard = KvGuard(core.scheduler, tag)
        preprocess.wrap(core, guard.salt_and_unseal)
        add_request.wrap(core.scheduler, guard.hide_unusable_handoff)
        look_up.wrap(core.scheduler.connector, guard.hide_unusable_handoff)
        update.wrap(core.scheduler, guard.seal_handoffs)
        if tag:
            # Given that config, the Rust frontend would hash prompts without the tag's salt.
            hash_config.replace(core, None)

    return attach


class KvGuard:
    """The wrappers for one engine core. Each is given the method that it wraps."""

    def __init__(self, scheduler: Scheduler, tag: str) -> None:
        self._scheduler = scheduler
        self._tag = tag

    def salt_and_unseal(
        self,
        preprocess: Callable[[EngineCoreRequest], tuple[Request, int]],
        request: EngineCoreRequest,
    ) -> tuple[Request, int]:
        """Adds the tag to a new request's cache salt, and unseals its handoff."""
        if self._tag:
            request.cache_salt = salted(request.cache_salt, self._tag)
        admitted, wave = preprocess(request)
        if isinstance(params := admitted.kv_transfer_params, dict):
            unseal(params)
            digest = prompt_digest(admitted.prompt_token_ids or ())
            setattr(admitted, _DIGEST, digest)
            if (theirs := foreign_tag(params, self._tag)) is not None:
                _warn_once(theirs, self._tag)
            elif is_for_another_prompt(params, digest):
                _warn_once_of_another_prompt()
        return admitted, wave

    def hide_unusable_handoff(
        self, method: Callable[..., Result], request: Request, *args: Any
    ) -> Result:
        """Hides the request's handoff for one call, if this engine must compute the prompt itself.

        The connector then finds nothing to load, but sees the handoff when blocks are allocated.
        A full local hit looks the same to it, so it tells the prefill node to free its blocks.
        """
        params = request.kv_transfer_params
        if (
            foreign_tag(params, self._tag) is not None
            or is_for_another_prompt(params, getattr(request, _DIGEST, ""))
            or self._must_sample_first_token(request)
        ):
            request.kv_transfer_params = None
        try:
            return method(request, *args)
        finally:
            request.kv_transfer_params = params

    def seal_handoffs(
        self, update: UpdateFromOutput, step: SchedulerOutput, result: ModelRunnerOutput
    ) -> StepOutputs:
        """Puts the tag and the prompt's digest on each handoff that a step returns."""
        if notices := result.kv_connector_output:
            # Some connectors report the release of a hidden handoff's blocks as a finished load.
            drop_stale_loads(self._scheduler, notices)
        # The update may forget a request that it finishes.
        requests = self._scheduler.requests.copy()
        by_client = update(step, result)
        for outputs in by_client.values():
            for output in outputs.outputs:
                if output.kv_transfer_params:
                    digest = getattr(requests.get(output.request_id), _DIGEST, "")
                    output.kv_transfer_params = seal(output.kv_transfer_params, self._tag, digest)
        return by_client

    def _must_sample_first_token(self, request: Request) -> bool:
        """Whether the handoff has a first token that the request cannot use.

        Such a token comes without logprobs, and this node's grammar has not seen it. A grammar need
        not see a token of the reasoning.
        """
        token = first_token(request.kv_transfer_params)
        if token is None:
            return False
        tags = (THINK_OPEN_ID, THINK_CLOSE_ID)
        if request.sampling_params.logprobs is not None:
            return True
        return bool(request.sampling_params.structured_outputs) and not (
            waits_for_reasoning(self._scheduler.vllm_config.structured_outputs_config)
            and last_think_tag([*request.prompt_token_ids[-2:], token], tags) == THINK_OPEN_ID
        )


@lru_cache(maxsize=16)
def _warn_once(theirs: str, ours: str) -> None:
    logger.warning(
        "dsv4-patch: a prefill node computed its KV with %.300r, but this engine uses %r. "
        "This engine computes those prompts again. Give both the same overlay and settings.",
        theirs or "no patch",
        ours or "no patch",
    )


@cache
def _warn_once_of_another_prompt() -> None:
    logger.warning(
        "dsv4-patch: a prefill node wrote another prompt for a request than this server did, or "
        "did not say which. This engine computes such prompts again. Give both the same version "
        "of the overlay, tokenizer mode, parsers, revision and --default-chat-template-kwargs."
    )
