"""The row-ledger soak at length, and what the overlay costs each release's scheduler."""

from collections import Counter
from collections.abc import Iterator
from statistics import median

from devkit.bench.figure import Figure
from devkit.image import temporary_image
from devkit.server import OVERLAY_ON, PREFIX_CACHE, RC3_V4, mtp
from devkit.soak import Soak, start_soak
from devkit.soak_plan import ASYNC, SIZES, WITH_PREFIX_CACHE, soak_plan
from devkit.stacks import RC3, STACKS

_REQUESTS = 10_000
_PATCHED = OVERLAY_ON | RC3_V4
_TOTALS = ("finished", "aborted", "preempted", "hit_tokens", "slots_read")
# Nearly all steps decode, which is where a cost for each request shows most.
_DECODING = {"count": 48, "prompt": 600, "reply": 1500}
_ROUNDS = 5


def measure() -> Iterator[Figure]:
    for release in (name for name, stack in STACKS.items() if stack.vllm_ascend):
        with (
            temporary_image(release) as image,
            start_soak(image, **_PATCHED) as patched,
            start_soak(image, **_PATCHED, VLLM_ASCEND_DSV4_SKIP="all") as stock,
        ):
            yield _faults(release, patched, release)
            yield _scheduler_cost(release, patched, stock)
            if release == RC3:
                yield from _capacity(patched, stock)
            if release in WITH_PREFIX_CACHE:
                with start_soak(image, **_PATCHED, **PREFIX_CACHE) as caching:
                    yield _faults(release, caching, f"{release} with prefix-cache")


def _faults(release: str, soak: Soak, title: str) -> Figure:
    plan, faults = soak_plan(release), []
    totals: Counter[str] = Counter()
    for name, server in plan.items():
        report = soak.run(traffic="mixed", arguments={"count": _REQUESTS // len(plan)}, **server)
        totals.update({each: getattr(report, each) for each in _TOTALS})
        faults += [f"{name}: {kind}: {example}" for kind, example in report.faults.items()]
    counts = [f"{count:,} {name.replace('_', ' ')}" for name, count in totals.items()]
    return Figure(f"{title}, kinds of fault", len(faults), "", 0, ", ".join(counts + faults))


def _scheduler_cost(release: str, patched: Soak, stock: Soak) -> Figure:
    def microseconds(soak: Soak) -> float:
        flags = (*SIZES, *ASYNC, *mtp(1))
        report = soak.run(flags, "alike", arguments=_DECODING, kv_gib=20, checks_slots=False)
        assert not report.faults, report.faults
        return float(report.scheduler_seconds / report.steps * 1e6)

    pairs = [(microseconds(patched), microseconds(stock)) for _ in range(_ROUNDS)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    basis = f"{ours:.0f} µs against {theirs:.0f}, for 16 sequences"
    return Figure(f"{release}, scheduler CPU a step", ours / theirs, "x", 1.1, basis)


def _capacity(patched: Soak, stock: Soak) -> Iterator[Figure]:
    short = {"count": 300, "prompt": 240, "reply": 20}
    ours, theirs = (
        soak.run((*SIZES, "--max-num-seqs", "256"), "alike", arguments=short, clients=300)
        for soak in (patched, stock)
    )
    basis = f"in 4 GiB; stock runs {theirs.most_at_once}"
    yield Figure(f"{RC3}, 240-token requests at once", ours.most_at_once, "", None, basis)
    c4_blocks, stocks_c4_blocks = ours.pool_blocks[0], theirs.pool_blocks[0]
    basis = f"{c4_blocks} blocks of 512 tokens against {stocks_c4_blocks}"
    yield Figure(
        f"{RC3}, tokens given up", 100 * (1 - c4_blocks / stocks_c4_blocks), "%", 15, basis
    )
