"""Checks that no runaway output costs the parser more than linear time."""

import gc
import time
from collections.abc import Iterator
from itertools import product

from devkit.bench.figure import Figure
from devkit.runaways import RUNAWAYS
from dsv4_patch.chat import ReplyContext, ReplyParser
from dsv4_patch.chat.conversation import Tool

_TOOLS = (Tool("tide", "", {}),)
_CHARACTERS = 20_000
_GROWTH = 8


def measure() -> Iterator[Figure]:
    growth: dict[str, float] = {}
    cost: dict[str, float] = {}
    for name, thinking, streamed in product(RUNAWAYS, (False, True), (False, True)):
        short, long = (
            min(_seconds(name, length, thinking, streamed) for _ in range(3)) / length
            for length in (_CHARACTERS, _CHARACTERS * _GROWTH)
        )
        growth[name] = max(growth.get(name, 0.0), long / short)
        cost[name] = max(cost.get(name, 0.0), long * 1e6)
    steepest, dearest = (max(each, key=each.__getitem__) for each in (growth, cost))
    yield Figure(
        f"time per character when a runaway output is {_GROWTH} times as long",
        growth[steepest],
        "x",
        2,
        f"the worst of {len(RUNAWAYS)} is {steepest}; "
        f"the dearest is {dearest}, at {cost[dearest]:.1f} µs a character",
    )


def _seconds(name: str, length: int, thinking: bool, streamed: bool) -> float:
    opening, unit = RUNAWAYS[name]
    text = opening + unit * (length // len(unit))
    deltas = [text[start : start + 4] for start in range(0, len(text), 4)] if streamed else [text]
    parser = ReplyParser(ReplyContext(thinking, _TOOLS))
    # The collector's passes come in bursts that would drown the trend.
    gc.disable()
    started = time.process_time()
    for delta in deltas:
        parser.feed(delta)
    parser.finish()
    elapsed = time.process_time() - started
    gc.enable()
    return elapsed
