"""What `prefix-cache` saves an agent, and what it costs the scheduler."""

import json
from collections.abc import Iterator, Sequence
from statistics import median
from types import SimpleNamespace
from typing import Any

from devkit.bench.chart import Bar, draw_bars
from devkit.bench.figure import Figure
from devkit.cache import REPO
from devkit.image import temporary_image
from devkit.server import OVERLAY_ON, PREFIX_CACHE, RC3_V4
from devkit.soak import Soak, start_soak
from devkit.soak_plan import AGENTS_IDEAL, ASYNC, SIZES, WITH_PREFIX_CACHE, usual_drafts
from devkit.stacks import RC3

# The test config's rope table is short, and the soak never reads it.
_PATCHED = OVERLAY_ON | RC3_V4 | {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
_CHART = REPO / "docs" / "prefix-cache.svg"
_SMALL_BLOCKS = ("--block-size", "32")
# Small chunks, or the room that a release reserves for one would hold every chat.
_TIGHT = ("--max-model-len", "36864", "--max-num-batched-tokens", "512")
_ROUNDS = 3


def measure() -> Iterator[Figure]:
    bars = {}
    for release in WITH_PREFIX_CACHE:
        with (
            temporary_image(release) as image,
            start_soak(image, **_PATCHED, **PREFIX_CACHE) as ours,
            start_soak(image, **_PATCHED, VLLM_ASCEND_DSV4_SKIP="all") as stock,
        ):
            bars[release] = _stock_bars(release, stock)
            plain = _waste(_trace(ours, ()))
            basis = "; ".join(f"{bar.label}: {bar.value:.2f}x" for bar in bars[release])
            yield Figure(f"{release}, prompt tokens against the ideal", plain, "x", 1.2, basis)
            bars[release].append(Bar("prefix-cache", plain, is_ours=True))
            yield from _with_drafts(release, ours, stock)
            yield _cold_prefill(release, ours, stock)
            yield _tight_memory(release, ours, stock)
            yield _look_up(release, ours)
    draw_bars(_CHART, "Prompt tokens computed on an agent trace, against the ideal", bars)


def _trace(soak: Soak, flags: Sequence[str], **scenario: Any) -> SimpleNamespace:
    scenario = {"kv_gib": 20, "clients": 8, "checks_slots": False} | scenario
    report = soak.run((*SIZES, *ASYNC, *flags), "agents", **scenario)
    assert not report.faults, report.faults
    return report


def _waste(report: SimpleNamespace) -> float:
    return float(report.prefilled / AGENTS_IDEAL)


def _stock_bars(release: str, stock: Soak) -> list[Bar]:
    bars = [Bar("stock", _waste(_trace(stock, ())))]
    if release != RC3:
        bars.append(Bar("stock, block size 32", _waste(_trace(stock, _SMALL_BLOCKS))))
    return bars


def _with_drafts(release: str, ours: Soak, stock: Soak) -> Iterator[Figure]:
    drafts = usual_drafts(release)
    pairs = [(_trace(ours, drafts), _trace(stock, drafts)) for _ in range(_ROUNDS)]
    basis = f"{json.loads(drafts[1])['method']}; stock {_waste(pairs[0][1]):.2f}x"
    yield Figure(f"{release}, the same with drafts", _waste(pairs[0][0]), "x", 1.2, basis)
    mine, theirs = (
        median(report.scheduler_seconds / report.steps * 1e6 for report in reports)
        for reports in zip(*pairs, strict=True)
    )
    basis = f"{mine:.0f} µs against {theirs:.0f}, on that trace"
    yield Figure(f"{release}, scheduler CPU a step", mine / theirs, "x", 1.2, basis)


def _cold_prefill(release: str, ours: Soak, stock: Soak) -> Figure:
    """The worst case: nothing is hit, and each step publishes 8,192 tokens."""
    prompts = {"count": 60, "prompt": 20_000, "reply": 2}
    reports = (
        soak.run((*SIZES, *ASYNC), "alike", arguments=prompts, kv_gib=60, checks_slots=False)
        for soak in (ours, stock)
    )
    mine, theirs = (report.scheduler_seconds / report.steps * 1e3 for report in reports)
    basis = f"stock {theirs:.2f} ms"
    return Figure(f"{release}, scheduler CPU a cold chunk", mine, " ms", None, basis)


def _tight_memory(release: str, ours: Soak, stock: Soak) -> Figure:
    """The chats end up needing about 1.7 GiB. Two run at a time, so the others can be evicted."""
    pairs = {}
    for flags, gib in (((), 1.0), ((), 1.7), (_SMALL_BLOCKS, 1.4)):
        if not (flags and release == RC3):
            # Longer prompts and shorter replies make the same chats in fewer steps.
            scenario = {"kv_gib": gib, "clients": 2, "arguments": {"new": 960, "reply": 40}}
            both = (_trace(soak, (*_TIGHT, *flags), **scenario) for soak in (ours, stock))
            mine, theirs = (report.prefilled for report in both)
            pairs[f"{gib} GiB{', block size 32' if flags else ''}"] = mine / theirs
    basis = "; ".join(f"{ratio:.2f}x in {name}" for name, ratio in pairs.items())
    return Figure(f"{release}, tight memory against stock", max(pairs.values()), "x", 1, basis)


def _look_up(release: str, ours: Soak) -> Figure:
    def seconds(tokens: int) -> float:
        arguments = {"first": (tokens, 1), "asks": [(tokens, 10, {})] * 5}
        flags = (*SIZES, "--max-model-len", str(1 << 20))
        report = ours.run(flags, "follow_ups", arguments=arguments, kv_gib=30, checks_slots=False)
        assert not report.faults, report.faults
        assert report.cached_tokens[-1] > tokens - 256
        return float(report.look_up_seconds / 5)

    short, long = seconds(125_000), seconds(1_000_000)
    basis = f"{long * 1e3:.1f} ms against {short * 1e3:.2f}"
    return Figure(f"{release}, look-up a token, 1M against 125k", long / short / 8, "x", 2, basis)
