"""Simulates a data-parallel server, and counts the prompt tokens that it computes.

An engine computes one prompt at a time, and decodes any number of replies beside it. The speeds
are assumptions, and the lock-step of expert parallelism is left out.
"""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from devkit.bench.routing.caches import Admitted, Cache, Layout, Segments
from devkit.bench.routing.policies import LeastLoaded
from devkit.bench.routing.traffic import Request, Traffic

PREFILL_TOKENS_PER_SECOND = 8000
SECONDS_PER_REPLY_TOKEN = 0.025
# The KV pool stores 7.8 KB a token in 512 GiB, and loads 10 GB a second.
_POOL_TOKENS = 512 * 2**30 // 7800
_LOADED_TOKENS_PER_SECOND = 10**10 / 7800


class Setup(NamedTuple):
    engines: int
    policy: type[LeastLoaded]
    cache: Callable[[Layout, float, bool], Cache]
    block_size: int
    chats_per_engine: int = 12
    # What an A3 leaves for Flash's chats. The windows of prefill chunks in flight come on top.
    gib: float = 26
    # Decode nodes generate the replies.
    only_prefills: bool = False
    has_pool: bool = False


class Outcome(NamedTuple):
    computed: int
    # The busiest engine's requests in flight at each moment, over the mean engine's.
    imbalance: float


@dataclass
class _Engine:
    cache: Cache
    waiting: deque[tuple[int, Request]] = field(default_factory=deque)
    is_prefilling: bool = False


class Replay:
    def __init__(self, traffic: Traffic, setup: Setup) -> None:
        layout = Layout(setup.block_size)
        self._setup, self._traffic = setup, traffic
        caches = (setup.cache(layout, setup.gib, setup.has_pool) for _ in range(setup.engines))
        self._engines = list(map(_Engine, caches))
        self._policy = setup.policy(setup.engines, self._engines[0].cache.step)
        self._pool = Segments(layout.stock_step, _POOL_TOKENS // layout.stock_step)
        self._in_flight = [0] * setup.engines
        self._turns = [deque(chat) for chat in traffic.chats]
        self._not_begun = deque(range(len(traffic.chats)))
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._now, self._computed, self._sent = 0.0, 0, 0

    def run(self) -> Outcome:
        setup, requests = self._setup, sum(map(len, self._turns))
        is_timed = self._traffic.is_timed
        for _ in range(requests if is_timed else setup.engines * setup.chats_per_engine):
            self._begin_a_chat()
        busiest = mean = 0.0
        while self._events:
            time, _, act = heapq.heappop(self._events)
            # At the end, the last long chats leave most engines with nothing to do.
            if is_timed or self._not_begun or self._sent <= requests / 2:
                busiest += (time - self._now) * max(self._in_flight)
                mean += (time - self._now) * sum(self._in_flight) / setup.engines
            self._now = time
            act()
        assert not any(self._in_flight), "a request did not fit"
        return Outcome(self._computed, busiest / mean if mean else 1)

    def _after(self, seconds: float, act: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._order), act))

    def _begin_a_chat(self) -> None:
        if self._not_begun:
            self._next_turn(self._not_begun.popleft())

    def _next_turn(self, chat: int) -> None:
        if turns := self._turns[chat]:
            self._after(turns[0].wait, partial(self._send, chat, turns.popleft()))
        else:
            self._begin_a_chat()

    def _send(self, chat: int, request: Request) -> None:
        engine = self._policy.choose(chat, request, self._in_flight)
        self._sent += 1
        self._in_flight[engine] += 1
        self._engines[engine].waiting.append((chat, request))
        self._admit(engine)

    def _admit(self, index: int) -> None:
        engine = self._engines[index]
        if engine.is_prefilling or not engine.waiting:
            return
        chat, request = engine.waiting[0]
        elsewhere = 0.0
        if self._setup.only_prefills:
            elsewhere = request.reply_length * SECONDS_PER_REPLY_TOKEN
            request = request._replace(text=request.text.cut(request.prompt_length + 1))
        in_the_pool = self._pool.look_up(request) if self._setup.has_pool else 0
        if not (admitted := engine.cache.admit(request, in_the_pool)):
            return
        engine.waiting.popleft()
        engine.is_prefilling = True
        loaded = max(0, in_the_pool - admitted.hit)
        computed = request.prompt_length - admitted.hit - loaded
        self._computed += computed
        seconds = computed / PREFILL_TOKENS_PER_SECOND + loaded / _LOADED_TOKENS_PER_SECOND
        self._after(seconds, partial(self._decode, index, chat, request, admitted, elsewhere))

    def _decode(
        self, index: int, chat: int, request: Request, admitted: Admitted, elsewhere: float
    ) -> None:
        def end() -> None:
            admitted.ended()
            self._policy.ended(chat, request)
            self._in_flight[index] -= 1
            self._after(elsewhere, partial(self._next_turn, chat))
            self._admit(index)

        admitted.prefilled()
        self._policy.prefilled(chat, request)
        if self._setup.has_pool:
            self._pool.keep(request, request.prompt_length)
        self._after((request.reply_length - 1) * SECONDS_PER_REPLY_TOKEN, end)
        self._engines[index].is_prefilling = False
        self._admit(index)
