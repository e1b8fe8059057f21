"""What a large request costs the API server, and how long it holds up another user's stream."""

import json
import time
import urllib.error
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, product
from threading import Event

from devkit.bench.bodies import CHAT, DIMENSIONS, EXTREMES, PATHS, Json, body
from devkit.bench.figure import Figure
from devkit.bench.process import cpu_so_far, json_request
from devkit.image import temporary_image
from devkit.models import TINY_V4, write_model
from devkit.server import DIRECT, FORK, OVERLAY_ON, RC3_V4, V4_FLAGS, Server, serve
from devkit.stacks import RC3

_STACKS = (RC3, "0.35.0rc1")
_FLAGS = ("--max-model-len", "131072", "--served-model-name", "dsv4", *V4_FLAGS)
_REPEATS = 3
_AT_ONCE = 4
_salts = map(str, count())


def measure() -> Iterator[Figure]:
    for stack in _STACKS:
        with temporary_image(stack) as image:
            model = write_model(image.folder / "model", TINY_V4)
            with serve(image, model, _FLAGS, **FORK, **OVERLAY_ON, **RC3_V4) as server:
                yield from _figures(stack, server)


def _figures(stack: str, server: Server) -> Iterator[Figure]:
    tenfold: dict[tuple[str, str], Json] = {}
    for name, (usual, make) in DIMENSIONS.items():
        costs = [
            [_cost(server, path, make(path, n)) for n in (usual, 10 * usual)] for path in PATHS
        ]
        few, many = max(costs, key=lambda pair: pair[1] / pair[0])
        basis = f"{many * 1e3:.0f} ms against {few * 1e3:.0f} ms; the worst of the three APIs"
        what = f"{stack}, API server CPU, {name}: {10 * usual} over {usual}"
        yield Figure(what, many / few, "x", 12, basis)
        tenfold |= {(name, path): make(path, 10 * usual) for path in PATHS}
    waits = {key: _longest_wait(server, key[1], each) for key, each in tenfold.items()}
    yield _wait_figure(f"{stack}, another stream's longest wait at ten times the usual", waits)
    waits = {
        (name, path): _longest_wait(server, path, EXTREMES[name](path))
        for name, path in product(EXTREMES, PATHS)
    }
    yield _wait_figure(f"{stack}, the same at the limits and past them", waits)
    waits = {
        ("tools", path): _longest_wait(server, path, tenfold["tools", path], _AT_ONCE)
        for path in PATHS
    }
    yield _wait_figure(f"{stack}, the same with {_AT_ONCE} tenfold requests at once", waits)


def _wait_figure(what: str, waits: dict[tuple[str, str], float]) -> Figure:
    name, path = worst = max(waits, key=waits.__getitem__)
    return Figure(what, waits[worst], " s", 0.25, f"the worst of {len(waits)}: {name}, {path}")


def _uncached(request: Json) -> bytes:
    return json.dumps(request | {"cache_salt": next(_salts), "stream": True}).encode()


def _cost(server: Server, path: str, request: Json) -> float:
    def once() -> float:
        before = cpu_so_far(server)
        if (status := _status(server, path, _uncached(request))) != 200:
            raise RuntimeError(f"{path} answered {status}")
        return cpu_so_far(server) - before

    return min(once() for _ in range(_REPEATS))


def _status(server: Server, path: str, content: bytes) -> int:
    try:
        with DIRECT.open(json_request(server, path, content)) as response:
            response.read()
    except urllib.error.HTTPError as refusal:
        if refusal.code >= 500:
            raise
        return refusal.code
    return 200


def _longest_wait(server: Server, path: str, request: Json, copies: int = 1) -> float:
    """Between two chunks of another user's stream, while this request is served."""
    contents, has_begun, is_over = [_uncached(request) for _ in range(copies)], Event(), Event()
    with ThreadPoolExecutor(1 + copies) as pool:
        listener = pool.submit(_listen, server, has_begun, is_over)
        has_begun.wait(60)
        try:
            list(pool.map(partial(_status, server, path), contents))
        finally:
            is_over.set()
        return listener.result()


def _listen(server: Server, has_begun: Event, is_over: Event) -> float:
    endless = {"max_tokens": 100_000, "ignore_eos": True, "skip_special_tokens": False}
    request = json_request(server, CHAT, _uncached(body(CHAT) | endless))
    longest = 0.0
    with DIRECT.open(request) as lines:
        lines.readline()
        last = time.monotonic()
        has_begun.set()
        for _ in lines:
            now = time.monotonic()
            longest, last = max(longest, now - last), now
            if is_over.is_set():
                return longest
    raise RuntimeError("the other user's stream ended")
