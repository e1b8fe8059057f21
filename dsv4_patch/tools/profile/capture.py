"""A capture's totals for each kernel."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from dsv4_patch.tools.profile.table import BadProfile

MOST_KERNELS = 20_000
_LONGEST_NAME = 300


@dataclass
class Op:
    name: str
    count: int = 0
    total_us: float = 0
    # The longest single call. None where the file does not say.
    longest_us: float | None = None

    @property
    def mean_us(self) -> float:
        return self.total_us / self.count if self.count else 0

    @property
    def is_collective(self) -> bool:
        """Whether this is communication between ranks, which op_statistic.csv leaves out."""
        return self.name.startswith("hcom_")


@dataclass
class Capture:
    path: Path
    kind: str
    ops: dict[str, Op] = field(default_factory=dict)
    # How often each kernel of the rules' `tokens` saw each (tokens, requests).
    batches: dict[str, Counter[tuple[int, int | None]]] = field(default_factory=dict)
    # Calls whose full name says that the weight is in the NZ layout.
    nz_calls: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def total_us(self) -> float:
        return sum(op.total_us for op in self.ops.values())

    def matching(self, pattern: str) -> list[Op]:
        return [op for op in self.by_time() if op.count and re.search(pattern, op.name)]

    def by_time(self) -> list[Op]:
        return sorted(self.ops.values(), key=lambda op: (-op.total_us, op.name))

    def add(self, name: str, count: int, total_us: float, longest_us: float | None) -> None:
        if not (op := self.ops.get(name)):
            if len(self.ops) >= MOST_KERNELS or len(name) > _LONGEST_NAME:
                limits = f"{MOST_KERNELS:,} kinds of kernel, or a name of over {_LONGEST_NAME}"
                raise BadProfile(f"{self.path} has over {limits} characters")
            op = self.ops[name] = Op(name)
        op.count += count
        op.total_us += total_us
        if longest_us is not None and longest_us > (op.longest_us or -1):
            op.longest_us = longest_us
