"""Chooses a data-parallel engine for each request, by what it has cached and by its load."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from dsv4_patch.cache.engine_record import EngineRecord, slots_of
from dsv4_patch.cache.prefix_keys import PrefixKeys

# These were tuned with `scripts/bench routing`, on the first part of each trace.

# Load is counted in requests. One request too many is as bad as computing this many tokens: the
# first number if nearly all prompt tokens are hits, as for agents, and the second if none are.
_LEAST_LOAD_COST, _MOST_LOAD_COST = 1000, 180_000
# Up to this load, even the shortest chat stays on its engine.
_LIGHT_LOAD = 4
# This many tokens of backlog count as one request.
_BACKLOG_PER_REQUEST = 130_000
# Chats that wait for a tool will be back, so this share of the load is a moving average.
_AVERAGE_SHARE = 0.1
# How many requests the moving averages span: of the load, for each engine; and of the misses.
_LOAD_SPAN, _MISS_SPAN = 16, 128


@dataclass
class _InFlight:
    engine: EngineRecord
    keys: PrefixKeys
    backlog: int
    reply: list[int] = field(default_factory=list)


class Router:
    """One API server's router. It guesses what each engine has cached from what was sent there.

    A request goes to the engine with the least cost, which has two parts:

    - The tokens that the engine would compute. A prefix that several requests are using counts
      for less, since the next ones will hit the new copy. So a system prompt spreads to every
      engine, and a chat stays on one.
    - The engine's load above the mean. It counts for more while the traffic has few hits.

    Of engines with equal costs, the least loaded one is chosen.

    For each request, the caller uses `choose` unless the client has chosen, then `begin`,
    `add_output` as tokens come, and `finish`.
    """

    def __init__(
        self, engines: int, file: int | None = None, server: int = 0, servers: int = 1
    ) -> None:
        """This is API server number `server` of `servers`, which all have the same `file` open."""
        self._file, self._server, self._servers = file, server, servers
        self._engines: list[EngineRecord] = []
        self._in_flight: dict[str, _InFlight] = {}
        self._miss_rate = 0.0
        self.resize(engines)

    def resize(self, engines: int) -> None:
        """Follows elastic scaling, which adds and removes the last engines."""
        while len(self._engines) > engines:
            removed = self._engines.pop()
            for name in [name for name, each in self._in_flight.items() if each.engine is removed]:
                self.finish(name)
            removed.forget_prefixes()
        for engine in range(len(self._engines), engines):
            self._engines.append(EngineRecord(self._file, engine, self._server, self._servers))

    def choose(self, keys: PrefixKeys) -> int:
        slots = slots_of(keys.lengths)
        matches = [engine.longest_match(keys.lengths, slots) for engine in self._engines]
        savings, users = self._savings(keys, matches)
        self._miss_rate += (1 - max(matches) / max(1, keys.length) - self._miss_rate) / _MISS_SPAN
        load_cost = max(_LEAST_LOAD_COST, _MOST_LOAD_COST * self._miss_rate**2)
        loads = [_load(engine) for engine in self._engines]
        fair_load = max(sum(loads) / len(loads), 0 if users else _LIGHT_LOAD)
        costs = [
            (load_cost * max(0, load - fair_load) - savings[match], load)
            for load, match in zip(loads, matches, strict=True)
        ]
        return costs.index(min(costs))

    def begin(self, name: str, engine: int, keys: PrefixKeys) -> None:
        # A client may use a request's id again.
        self.finish(name)
        record = self._engines[engine]
        backlog = keys.length - record.longest_match(keys.lengths, slots_of(keys.lengths))
        self._in_flight[name] = _InFlight(record, keys, backlog)
        record.add_load(1, backlog)
        record.remember(keys.lengths, more_users=1)
        for each in self._engines:
            each.update_average(1 / (_LOAD_SPAN * len(self._engines)))

    def add_output(self, name: str, tokens: Sequence[int]) -> None:
        if request := self._in_flight.get(name):
            request.reply += tokens
            if request.backlog:
                request.engine.add_load(0, -request.backlog)
                request.backlog = 0

    def finish(self, name: str) -> None:
        """Ends a request, if it is in flight. The next turn may hit its reply too."""
        if request := self._in_flight.pop(name, None):
            engine, keys = request.engine, request.keys
            engine.add_load(-1, -request.backlog)
            engine.release(keys.lengths)
            in_prompt = len(keys.lengths)
            # The last token was sampled, and never computed.
            keys.extend(request.reply[:-1])
            engine.remember(islice(keys.lengths, in_prompt, None), more_users=0)

    def forget(self, engine: int) -> None:
        """Follows a reset of the engine's cache."""
        self._engines[engine].forget_prefixes()

    def close(self) -> None:
        """Takes this API server's requests out of the load that the others see."""
        for engine in self._engines:
            engine.clear_load()

    def _savings(self, keys: PrefixKeys, matches: list[int]) -> tuple[dict[int, float], int]:
        """Returns what a hit of each of these lengths is worth, and the users of the longest."""
        savings, shorter, users, lengths = {0: 0.0}, 0, 0, set(matches)
        for key, length in keys.lengths.items():
            if length in lengths:
                users = sum(engine.users(key) for engine in self._engines)
                savings[length] = savings[shorter] + (length - shorter) / (1 + users)
                shorter = length
        return savings, users


def _load(engine: EngineRecord) -> float:
    requests = engine.requests + engine.backlog / _BACKLOG_PER_REQUEST
    return (1 - _AVERAGE_SHARE) * requests + _AVERAGE_SHARE * engine.average_requests
