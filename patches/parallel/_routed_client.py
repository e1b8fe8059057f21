"""Connects the router to one API server's engine client."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dsv4_patch.cache.prefix_keys import PrefixKeys
from dsv4_patch.cache.router import Router
from dsv4_patch.cache.shared_file import open_offered
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.engine_client import (
    BalancingClient,
    CoreOutputs,
    CoreRequest,
    has_emptied_the_cache,
)


class RoutedClient:
    """Gives a request a rank, as a client's header would. vllm then keeps track of it as usual.

    If the router ever raises, vllm's own choice takes over, and no request fails.
    """

    def __init__(self, client: BalancingClient, hit_step: int) -> None:
        self._client, self._hit_step = client, hit_step
        self._router = _router_for(client)
        self._has_failed = False

    def choose_engine(self, stock: Callable[[CoreRequest], bytes], request: CoreRequest) -> bytes:
        if self._has_failed:
            return stock(request)
        asked_for = request.data_parallel_rank
        with self._giving_up_on_errors():
            self._router.resize(len(self._client.core_engines))
            keys = self._keys(request)
            # Some pooling requests must meet on one engine, and vllm sees to that.
            if asked_for is None and request.pooling_params is None:
                request.data_parallel_rank = self._router.choose(keys)
        try:
            engine = stock(request)
        finally:
            # With n > 1, the next sample is a copy of this request.
            request.data_parallel_rank = asked_for
        if not self._has_failed:
            with self._giving_up_on_errors():
                rank = self._client.core_engines.index(engine)
                self._router.begin(request.request_id, rank, keys)
        return engine

    def read_outputs(self, outputs: CoreOutputs) -> None:
        if self._has_failed:
            return
        with self._giving_up_on_errors():
            for output in outputs.outputs:
                self._router.add_output(output.request_id, output.new_token_ids)
                if output.finish_reason is not None:
                    self._router.finish(output.request_id)
        self._finish(outputs.finished_requests or ())

    async def abort(self, stock: Callable[..., Awaitable[None]], request_ids: list[str]) -> None:
        """No engine reports the end of a request that never reached it."""
        self._finish(request_ids)
        await stock(request_ids)

    async def call_engine(
        self, stock: Callable[..., Awaitable[object]], method: str, *args: Any, **kwargs: Any
    ) -> object:
        result = await stock(method, *args, **kwargs)
        if not self._has_failed:
            with self._giving_up_on_errors():
                engines, engine = self._client.core_engines, kwargs["engine"]
                self._router.resize(len(engines))
                if engine in engines and has_emptied_the_cache(method, args, result):
                    self._router.forget(engines.index(engine))
        return result

    def _finish(self, request_ids: Iterable[str]) -> None:
        if not self._has_failed:
            with self._giving_up_on_errors():
                for request_id in request_ids:
                    self._router.finish(request_id)

    def _keys(self, request: CoreRequest) -> PrefixKeys:
        lora = request.lora_request
        keys = PrefixKeys(self._hit_step, (request.cache_salt, lora and lora.lora_name))
        if request.prompt_token_ids is not None:
            keys.extend(request.prompt_token_ids)
        return keys

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._has_failed = True
            logger.exception("dsv4-patch: prefix-routing failed, so vllm now chooses the engines")
            with suppress(Exception):
                self._router.close()


def _router_for(client: BalancingClient) -> Router:
    engines = len(client.core_engines)
    if client.client_count > 1:
        try:
            return Router(engines, open_offered(), client.client_index, client.client_count)
        except OSError as error:
            logger.warning(
                "dsv4-patch: this API server routes alone, since it cannot share memory with the "
                "others: %s. For more prefix hits, use --api-server-count 1",
                error,
            )
    return Router(engines)
