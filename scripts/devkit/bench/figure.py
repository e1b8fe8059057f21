"""One line of a benchmark's result."""

from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    unit: str
    at_most: float
    basis: str

    @property
    def is_met(self) -> bool:
        return self.value <= self.at_most

    def __str__(self) -> str:
        return (
            f"{'ok' if self.is_met else 'MISSED':6} {self.what}: {self.value:.4g}{self.unit} "
            f"(target {self.at_most:g}{self.unit}; {self.basis})"
        )
