"""What differs between two captures, which need not be of the same length."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from statistics import median
from typing import NamedTuple

from dsv4_patch.tools.profile.capture import Capture, Op
from dsv4_patch.tools.profile.inference import is_nearly
from dsv4_patch.tools.profile.rules import RULES

_COUNT_TOLERANCE = 0.02
_NOTABLE_CHANGE = 0.1
# A change below this share of the capture's time is noise.
_NOTABLE_SHARE = 0.001
_SIMILAR_NAME = 0.6
# Only the costliest are matched by count, so that the work stays bounded.
_MOST_MATCHED = 200


class Replacement(NamedTuple):
    # `fused` or `renamed`.
    kind: str
    before: list[Op]
    after: Op
    evidence: str


class Comparison:
    def __init__(self, before: Capture, after: Capture) -> None:
        self.omits_collectives = before.kind != after.kind
        self._old, self._new = (
            {
                op.name: op
                for op in each.by_time()
                if not (self.omits_collectives and op.is_collective)
            }
            for each in (before, after)
        )
        self._common = [(old, self._new[n]) for n, old in self._old.items() if n in self._new]
        ratios = [new.count / old.count for old, new in self._common if old.count and new.count]
        # How many times as many steps the new capture has.
        self.scale = median(ratios) if ratios else 1.0
        self.appeared = [op for name, op in self._new.items() if name not in self._old]
        self.vanished = [op for name, op in self._old.items() if name not in self._new]
        self.replacements = list(self._replacements())
        self.changed = self._changed(after.total_us * _NOTABLE_SHARE)

    def _changed(self, notable_us: float) -> list[tuple[Op, Op]]:
        def gain(pair: tuple[Op, Op]) -> float:
            return abs(pair[1].total_us - pair[0].total_us * self.scale)

        return [
            pair
            for pair in sorted(self._common, key=gain, reverse=True)
            if gain(pair) > max(notable_us, _NOTABLE_CHANGE * pair[0].total_us * self.scale)
        ]

    def _replacements(self) -> Iterator[Replacement]:
        fewer = [old for old, new in self._common if new.count < 0.9 * old.count * self.scale]
        unexplained, left = [], self.vanished[:_MOST_MATCHED]
        for new in self.appeared[:_MOST_MATCHED]:
            known = [rule["from"] for rule in RULES["fusions"] if re.search(rule["into"], new.name)]
            if parts := [
                op for op in (*self.vanished, *fewer) if known and re.search(known[0], op.name)
            ]:
                left = [op for op in left if op not in parts]
                yield Replacement("fused", parts, new, "a known fusion")
            else:
                unexplained.append(new)
        for new in unexplained:
            alike = [op for op in left if self._has_its_count(op, new)]
            named = [op for op in alike if _similarity(op, new) >= _SIMILAR_NAME]
            # A name that holds several of theirs, such as AddRmsNorm, is a fusion of them.
            within = [op for op in alike if op.name.lower() in new.name.lower()]
            if named and len(within) < 2:
                alike = [max(named, key=lambda op: _similarity(op, new))]
            if alike:
                left = [op for op in left if op not in alike]
                kind = "fused" if len(alike) > 1 else "renamed"
                yield Replacement(kind, alike, new, "their counts match")

    def _has_its_count(self, old: Op, new: Op) -> bool:
        return is_nearly(old.count * self.scale, new.count, _COUNT_TOLERANCE)


def _similarity(old: Op, new: Op) -> float:
    return SequenceMatcher(None, old.name.lower(), new.name.lower()).ratio()
