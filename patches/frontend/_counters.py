"""Counts an API server's tool calls, refusals and token cache use for Prometheus.

The middleware says which API a request belongs to. The start-up probes bypass all middleware, so
nothing of theirs is counted.
"""

from collections.abc import Awaitable, Iterable
from contextvars import ContextVar
from http import HTTPStatus
from itertools import product

from dsv4_patch.apis import Json
from dsv4_patch.apis.asgi import App, Receive, Send
from dsv4_patch.apis.errors import error_message
from dsv4_patch.apis.refusals import APIS, CAUSES, CHAT_APIS, api_of, cause_of
from dsv4_patch.chat.outcomes import Outcome
from dsv4_patch.chat.token_cache import TokenCache

_SERVING: ContextVar["tuple[Counters, str] | None"] = ContextVar("dsv4_counters", default=None)
_REFUSALS = range(HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR)


class Counters:
    """One process's series. With several API servers, prometheus_client adds them up."""

    def __init__(self) -> None:
        from prometheus_client import Counter

        self.calls = Counter(
            "dsv4_patch_tool_calls", "Tool calls that the model began.", ["api", "outcome"]
        )
        self._refusals = Counter(
            "dsv4_patch_refusals", "Requests that got a 4xx status.", ["api", "cause"]
        )
        # A series that is born at 1 would not show in `rate`.
        for api, outcome in product(CHAT_APIS, Outcome):
            self.calls.labels(api, outcome.value)
        for api, cause in product(APIS, CAUSES):
            self._refusals.labels(api, cause)

    def middleware(self, app: App) -> App:
        async def serve(scope: Json, receive: Receive, send: Send) -> None:
            api = api_of(scope.get("path", ""))
            token = _SERVING.set((self, api))
            try:
                await app(scope, receive, self._counting_refusals(api, send))
            finally:
                _SERVING.reset(token)

        return serve

    def _counting_refusals(self, api: str, send: Send) -> Send:
        status = 0

        def count_and_send(message: Json) -> Awaitable[None]:
            nonlocal status
            if status in _REFUSALS:
                cause = cause_of(status, error_message(message.get("body", b"")))
                self._refusals.labels(api, cause).inc()
            # Only the message that starts a response has a status. The next one has the body.
            status = message.get("status", 0)
            return send(message)

        return count_and_send


def count_calls(outcomes: Iterable[Outcome]) -> None:
    """Counts the calls of one reply to the request that is being served."""
    if serving := _SERVING.get():
        counters, api = serving
        for outcome in outcomes:
            counters.calls.labels(api, outcome.value).inc()


def watch(cache: TokenCache) -> None:
    """Publishes the use of the token cache from now on."""
    from prometheus_client import Counter, Gauge

    tokens = Counter(
        "dsv4_patch_token_cache_tokens", "Prompt tokens that were looked up.", ["result"]
    )
    hits, misses = tokens.labels("hit"), tokens.labels("miss")
    size = Gauge("dsv4_patch_token_cache_bytes", "The cache's size.", multiprocess_mode="livesum")

    def publish(hit: int, missed: int) -> None:
        hits.inc(hit)
        misses.inc(missed)
        size.set(cache.bytes)

    cache.on_use = publish
    publish(0, 0)
