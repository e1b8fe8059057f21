"""The ways of choosing an engine that a replay compares."""

from collections.abc import Sequence
from hashlib import blake2b

from devkit.bench.routing.traffic import Request
from dsv4_patch.cache.prefix_keys import PrefixKeys
from dsv4_patch.cache.router import Router


class LeastLoaded:
    """Stock at its best, as from vllm 0.30 on: the fewest requests in flight, and ties rotate."""

    def __init__(self, engines: int, step: int) -> None:
        self._engines, self._first = engines, -1

    def choose(self, chat: int, request: Request, in_flight: Sequence[int]) -> int:
        self._first += 1
        in_turn = ((self._first + each) % self._engines for each in range(self._engines))
        return min(in_turn, key=in_flight.__getitem__)

    def prefilled(self, chat: int, request: Request) -> None:
        pass

    def ended(self, chat: int, request: Request) -> None:
        pass


class ChatHash(LeastLoaded):
    """What a proxy gives that hashes a chat's id."""

    def choose(self, chat: int, request: Request, in_flight: Sequence[int]) -> int:
        return int(blake2b(str(chat).encode()).hexdigest(), 16) % self._engines


class PrefixRouting(LeastLoaded):
    """The shipped router. It is given only what an API server sees."""

    def __init__(self, engines: int, step: int) -> None:
        self._router, self._step = Router(engines), step

    def choose(self, chat: int, request: Request, in_flight: Sequence[int]) -> int:
        return self.route(str(chat), request.text.tokens(0, request.prompt_length))

    def route(self, name: str, prompt: Sequence[int]) -> int:
        keys = PrefixKeys(self._step)
        keys.extend(prompt)
        engine = self._router.choose(keys)
        self._router.begin(name, engine, keys)
        return engine

    def prefilled(self, chat: int, request: Request) -> None:
        reply = request.text.tokens(request.prompt_length, request.text.length)
        self._router.add_output(str(chat), reply)

    def ended(self, chat: int, request: Request) -> None:
        self._router.finish(str(chat))
