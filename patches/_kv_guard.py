"""Tags the KV that one engine core gives out, and keeps it from loading any with another tag."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from dsv4_patch.cache.kv_exchange import foreign_tag, salted, seal, unseal
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.start_up import logger


def declare_kv_guard(patch: Patch) -> Callable[[Any, str], None]:
    """Returns a function that guards an engine core, given the core and its tag."""
    return lambda core, tag: KvGuard(tag).attach(core)


class KvGuard:
    def __init__(self, tag: str) -> None:
        self._tag = tag

    def attach(self, core: Any) -> None:
        """Wraps methods of the instances, whose classes vllm-ascend and the user choose."""
        self._scheduler = scheduler = core.scheduler
        _around(core, "preprocess_add_request", self._admit)
        _around(scheduler, "add_request", self._as_a_local_request)
        _around(scheduler.connector, "get_num_new_matched_tokens", self._as_a_local_request)
        _around(scheduler, "update_from_output", self._seal_handoffs)
        if self._tag and hasattr(core, "prefix_hash_config"):
            # With it, the Rust frontend would hash prompts itself, under the client's salt alone.
            core.prefix_hash_config = None

    def _admit(self, preprocess: Callable[[Any], Any], request: Any) -> Any:
        if self._tag:
            request.cache_salt = salted(request.cache_salt, self._tag)
        admitted, wave = preprocess(request)
        if isinstance(params := admitted.kv_transfer_params, dict):
            unseal(params)
            if (theirs := foreign_tag(params, self._tag)) is not None:
                _warn_once(theirs, self._tag)
        return admitted, wave

    def _as_a_local_request(self, method: Callable[..., Any], request: Any, *args: Any) -> Any:
        """The connector finds nothing to load, and then sees the handoff as blocks are allocated.

        That is what it sees after a full local hit, and so it has the prefill node free its blocks.
        """
        with self._foreign_handoff_hidden(request):
            return method(request, *args)

    @contextmanager
    def _foreign_handoff_hidden(self, request: Any) -> Iterator[None]:
        params = request.kv_transfer_params
        if foreign_tag(params, self._tag) is not None or _needs_its_own_first_token(request):
            request.kv_transfer_params = None
        try:
            yield
        finally:
            request.kv_transfer_params = params

    def _seal_handoffs(self, update: Callable[..., Any], step: Any, result: Any) -> Any:
        self._drop_notices_of_no_load(result.kv_connector_output)
        by_client = update(step, result)
        for outputs in by_client.values():
            for output in outputs.outputs:
                if output.kv_transfer_params:
                    output.kv_transfer_params = seal(output.kv_transfer_params, self._tag)
        return by_client

    def _drop_notices_of_no_load(self, news: Any) -> None:
        """Some connectors report a release as a finished load, on which the scheduler asserts."""
        if news and news.finished_recving:
            news.finished_recving = set(filter(self._may_be_loading, news.finished_recving))

    def _may_be_loading(self, request_id: str) -> bool:
        request = self._scheduler.requests.get(request_id)
        if request is None:
            return False
        # One that is aborted in mid-load keeps its blocks until the load ends.
        return bool(request.status.name == "WAITING_FOR_REMOTE_KVS" or request.is_finished())


def _needs_its_own_first_token(request: Any) -> bool:
    """0.13.0rc3's handoff has that token, without logprobs and unseen by this node's grammar."""
    has_token = "new_token_id" in (request.kv_transfer_params or {})
    options = request.sampling_params
    return has_token and bool(options.logprobs is not None or options.structured_outputs)


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


@lru_cache(maxsize=16)
def _warn_once(theirs: str, ours: str) -> None:
    logger.warning(
        "dsv4-patch: a prefill node's KV was computed with %.300r, and this engine's is with %r. "
        "Its prompts are computed again here. Give both the same overlay and settings.",
        theirs or "no patch",
        ours or "no patch",
    )
