"""The configuration that a capture implies, and the kernels that lie on one path."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dsv4_patch.tools.profile.batches import batches_of, spans
from dsv4_patch.tools.profile.capture import Capture, Op
from dsv4_patch.tools.profile.rules import RULES, pattern

# Below this, counts are equal by chance.
_FEWEST_CALLS = 10
# A capture begins and ends in the middle of a step.
_COUNT_TOLERANCE = 0.002


class Implied(NamedTuple):
    topic: str
    value: str
    evidence: str


def counted(ops: Iterable[Op], most: int = 8) -> str:
    return ", ".join(f"{op.name} x{op.count:,}" for op in list(ops)[:most])


def implied_configuration(capture: Capture) -> Iterator[Implied]:
    """Yields the result of the first rule that holds, for each topic."""
    decided = set()
    for rule in RULES["implies"]:
        found = [capture.matching(pattern(*groups)) for groups in rule["all"]]
        if rule["topic"] not in decided and all(found):
            decided.add(rule["topic"])
            evidence = counted(op for ops in found for op in ops)
            caveat = f"; {rule['caveat']}" if "caveat" in rule else ""
            yield Implied(rule["topic"], rule["value"], evidence + caveat)
    if capture.nz_calls:
        yield Implied("weight layout", "NZ", f"WeightNz in {capture.nz_calls:,} calls' names")
    yield from _from_shapes(capture)


def _from_shapes(capture: Capture) -> Iterator[Implied]:
    if not (batches := batches_of(capture)):
        return
    for topic, calls in (("prefill", batches.prefill), ("decode", batches.decode)):
        if calls:
            yield Implied(f"{topic} tokens", spans(calls), f"{batches.kernel}'s first input")
    if batches.drafts is not None:
        width = batches.drafts + 1
        evidence = (
            f"{batches.widths[width]:,} of its decode calls have {width} for each request"
            if batches.widths
            else f"its decode calls run from 1 to {width}, if one request was running"
        )
        yield Implied("draft tokens", str(batches.drafts), f"{batches.kernel}: {evidence}")


def is_nearly(count: float, other: float, tolerance: float = _COUNT_TOLERANCE) -> bool:
    """Whether two counts agree within a tolerance. Small counts must be equal."""
    slack = max(count, other) * tolerance
    return abs(count - other) <= (max(slack, 1) if count >= 100 else slack)


def paired_by_count(capture: Capture) -> list[list[Op]]:
    """Groups the kernels whose counts are nearly equal, the costliest group first."""
    groups: list[list[Op]] = []
    for op in sorted(capture.by_time(), key=lambda op: op.count):
        if groups and is_nearly(groups[-1][0].count, op.count):
            groups[-1].append(op)
        elif op.count >= _FEWEST_CALLS:
            groups.append([op])
    pairs = [sorted(group, key=lambda op: -op.total_us) for group in groups if len(group) > 1]
    return sorted(pairs, key=lambda group: -sum(op.total_us for op in group))
