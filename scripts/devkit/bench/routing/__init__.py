"""What `prefix-routing` saves a data-parallel server. docs/routing.md describes the method."""

import gc
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from devkit.bench.figure import Figure
from devkit.bench.routing.against_soak import RELEASE, compare_with_the_soak, sample_of
from devkit.bench.routing.policies import PrefixRouting
from devkit.bench.routing.rows import Row, generated_rows, replay_row, trace_rows
from devkit.bench.routing.traces import read_trace
from devkit.bench.routing.traffic import Traffic, agents
from dsv4_patch.cache.prefix_index import ALIGNMENT

# In $DSV4_TEST_DATA/traces, each with the beginning of its rows' names.
_PUBLIC_TRACES = {"claude-code.jsonl": "", "mooncake-conversation.jsonl": "mooncake_"}
_MOST_PROCESSES = 4


class Results(NamedTuple):
    as_json: dict[str, Any]
    figures: list[Figure]


def measure() -> Iterator[Figure]:
    yield from run(None).figures


def run(trace: Path | None) -> Results:
    """Raises BadTrace."""
    traces, left_out = _read_traces(trace)
    for each in left_out:
        print(f"left out: {each}", file=sys.stderr)
    rows = [row for prefix, each in traces.items() for row in trace_rows(each, prefix)]
    rows += generated_rows()
    results: dict[str, Any] = {"route_ms": _route_milliseconds()}
    with ProcessPoolExecutor(min(_MOST_PROCESSES, len(os.sched_getaffinity(0)))) as pool:
        real = pool.submit(compare_with_the_soak, sample_of(traces.get("") or agents(8)))
        longest_first = sorted(
            rows, key=lambda row: -row.traffic.prompt_tokens / row.setup.block_size
        )
        replays = {row.name: pool.submit(_replay_quickly, row) for row in longest_first}
        results |= {row.name: replays[row.name].result() for row in rows}
        results |= {"soak": real.result(), "left_out": left_out}
    figures = [figure for row in rows for figure in _row_figures(row, results[row.name])]
    figures += (*_soak_figures(results["soak"]), *_speed_figures(results["route_ms"]))
    return Results(results, figures)


def _replay_quickly(row: Row) -> dict[str, float]:
    """A replay makes millions of tuples but few cycles, so the collector would only slow it."""
    gc.collect()
    gc.disable()
    return replay_row(row)


def _read_traces(given: Path | None) -> tuple[dict[str, Traffic], list[str]]:
    folder = os.environ.get("DSV4_TEST_DATA")
    traces, left_out = {}, []
    for name, prefix in {given.name: ""}.items() if given else _PUBLIC_TRACES.items():
        path = given or Path(folder or "", "traces", name)
        if given or (folder and path.exists()):
            traces[prefix], too_long = read_trace(path)
            if too_long:
                left_out.append(f"{too_long} requests of {name} that are too long for V4")
        else:
            left_out.append(f"{name}, which is not in $DSV4_TEST_DATA/traces; or give --trace")
    return traces, left_out


def _route_milliseconds() -> dict[str, float]:
    """The median over a chat's turns at DP 16, from the prompt's tokens to the request's record."""
    rng, router, times = Random(0), PrefixRouting(16, ALIGNMENT), {}
    for name, length in (("125k", 125_000), ("1m", 1_000_000)):
        prompt, seconds = [rng.randrange(129_280) for _ in range(length)], []
        for _ in range(21):
            began = time.thread_time()
            router.route(name, prompt)
            seconds.append(time.thread_time() - began)
        times[name] = sorted(seconds)[10] * 1e3
    return times


def _row_figures(row: Row, result: dict[str, float]) -> Iterator[Figure]:
    ours, imbalance, stocks = result["overlay"], result["imbalance"], result["stock_imbalance"]
    basis = f"stock {result['stock']:.2f}x; simulated, {result['requests']:,} requests"
    yield Figure(f"{row.title}, prompt tokens against the ideal", ours, "x", row.most_tokens, basis)
    if row.setup.engines > 1:
        over_stock = row.most_imbalance_over_stock
        most = round(over_stock * stocks, 3) if over_stock else row.most_imbalance
        yield Figure(f"{row.title}, imbalance", imbalance, "x", most, f"stock {stocks:.3f}x")
    if row.compares_chat_hash:
        basis = f"imbalance {result['routing_alone_imbalance']:.2f}x"
        yield Figure(
            f"{row.title}, without prefix-cache", result["routing_alone"], "x", None, basis
        )
        hashed = result["chat_hash"]
        basis = f"a chat hash over stock's cache: {hashed:.2f}x, imbalance "
        basis += f"{result['chat_hash_imbalance']:.2f}x"
        share = (ours - 1) / (hashed - 1) if hashed > 1 else 0
        yield Figure(f"{row.title}, excess against a chat hash's", share, "x", 0.25, basis)


def _soak_figures(result: dict[str, float]) -> Iterator[Figure]:
    title = f"one engine, {RELEASE}'s real scheduler"
    basis = f"stock {result['stock']:.2f}x; {result['requests']} requests"
    yield Figure(f"{title}, prompt tokens against the ideal", result["overlay"], "x", None, basis)
    for name in ("stock", "overlay"):
        replayed = result[f"{name}_replayed"]
        error = 100 * abs(replayed / result[name] - 1)
        yield Figure(f"the replay's error for {name}", error, "%", 3, f"it gives {replayed:.3f}x")


def _speed_figures(times: dict[str, float]) -> Iterator[Figure]:
    short, long = times["125k"], times["1m"]
    yield Figure("routing a prompt of 1M tokens", long, " ms", 5, "DP 16")
    yield Figure("routing a token, 1M against 125k", long / short / 8, "x", 1.5, f"{short:.2f} ms")
