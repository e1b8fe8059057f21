"""The comparisons that the benchmark makes, and their targets."""

from collections.abc import Iterator
from typing import NamedTuple

from devkit.bench.routing.caches import IndexedCache, StockCache
from devkit.bench.routing.policies import ChatHash, LeastLoaded, PrefixRouting
from devkit.bench.routing.replay import PREFILL_TOKENS_PER_SECOND, Replay, Setup
from devkit.bench.routing.traffic import Traffic, agents, one_turn_chats

# Replaying this many prompt tokens through the index takes about 17 s.
_BILLION = 10**9
# Fewer would not keep the engines busy, and the imbalance would show only that.
_LEAST_CHATS = 256
# Stock hits most at the smallest block size. With `prefix-cache`, the largest costs least.
_SMALL_BLOCKS, _LARGE_BLOCKS = 32, 128
# A timed trace is paced so that, with no hit, the engines would prefill this much of the time.
_PREFILL_SHARE = 2 / 3


class Row(NamedTuple):
    name: str
    title: str
    traffic: Traffic
    setup: Setup
    # Targets: the prompt tokens over the ideal, the imbalance, and that over stock's.
    most_tokens: float | None = None
    most_imbalance: float | None = None
    most_imbalance_over_stock: float | None = None
    compares_chat_hash: bool = False


def trace_rows(traffic: Traffic, prefix: str = "") -> Iterator[Row]:
    """A short trace of chats is repeated. A long one is cut, so that the time stays bounded."""
    if traffic.is_timed:
        sample = traffic.first(_BILLION // 4, requests=15_000)
        for engines in (2, 4, 16):
            paced = sample.paced(_PREFILL_SHARE * engines * PREFILL_TOKENS_PER_SECOND)
            title = f"timed requests, DP {engines}"
            yield Row(f"{prefix}dp{engines}", title, paced, _ours(engines), None, None, 1.05)
        return
    traffic = traffic.repeated(_LEAST_CHATS)
    few, some, most = (traffic.first(int(each * _BILLION)) for each in (0.5, 1, 3.5))
    yield Row("dp1", "chats, one engine", few, _ours(1), 1.15)
    yield Row("dp2", "chats, DP 2", some, _ours(2), 1.15)
    yield Row("dp4", "chats, DP 4", most, _ours(4), 1.15, 1.5, compares_chat_hash=True)
    yield Row("dp16", "chats, DP 16", most, _ours(16), 1.15)
    prefill = _ours(4)._replace(only_prefills=True)
    yield Row("prefill_dp4", "chats, prefill nodes, DP 4", some, prefill, 1.25)
    # The pool's steps are stock's, so it needs small blocks.
    pool = _ours(4)._replace(block_size=_SMALL_BLOCKS, chats_per_engine=32, gib=18, has_pool=True)
    title = "32 chats an engine in 18 GiB with the pool, DP 4"
    yield Row("pool_dp4", title, traffic.first(2 * _BILLION), pool, 1.2)


def generated_rows() -> Iterator[Row]:
    for engines in (2, 4, 16):
        setup = _ours(engines)._replace(chats_per_engine=8)
        yield Row(f"agents_dp{engines}", f"agents, DP {engines}", agents(8 * engines), setup, 1.3)
    for name, title, system in (("unshared", "nothing", 0), ("system", "a system prompt", 20_000)):
        traffic = one_turn_chats(system, per_second=4)
        title = f"requests that share {title}, DP 4"
        yield Row(f"{name}_dp4", title, traffic, _ours(4), most_imbalance_over_stock=1.05)


def replay_row(row: Row) -> dict[str, float]:
    ideal = row.traffic.ideal()
    stocks = row.setup._replace(policy=LeastLoaded, cache=StockCache, block_size=_SMALL_BLOCKS)
    stock, ours = (Replay(row.traffic, setup).run() for setup in (stocks, row.setup))
    result = {
        "stock": stock.computed / ideal,
        "overlay": ours.computed / ideal,
        "imbalance": ours.imbalance,
        "stock_imbalance": stock.imbalance,
        "requests": sum(map(len, row.traffic.chats)),
    }
    if row.compares_chat_hash:
        for name, policy in (("chat_hash", ChatHash), ("routing_alone", PrefixRouting)):
            outcome = Replay(row.traffic, stocks._replace(policy=policy)).run()
            result |= {name: outcome.computed / ideal, f"{name}_imbalance": outcome.imbalance}
    return result


def _ours(engines: int) -> Setup:
    return Setup(engines, PrefixRouting, IndexedCache, _LARGE_BLOCKS)
