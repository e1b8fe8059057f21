"""One line of a benchmark's result."""

from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    unit: str
    # None for a figure that is only reported.
    at_most: float | None
    basis: str

    @property
    def is_met(self) -> bool:
        return self.at_most is None or self.value <= self.at_most

    def __str__(self) -> str:
        target = "" if self.at_most is None else f"target {self.at_most:g}{self.unit}; "
        return (
            f"{'ok' if self.is_met else 'MISSED':6} {self.what}: {self.value:.4g}{self.unit} "
            f"({target}{self.basis})"
        )
