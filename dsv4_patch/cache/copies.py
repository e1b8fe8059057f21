"""The copies in device memory that the prefix cache needs before a step's forward pass.

The scheduler attaches them to vllm's SchedulerOutput, and each worker makes them in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

_ATTRIBUTE = "dsv4_copies"


class Copy:
    """The base class of every kind of copy."""


@dataclass(frozen=True)
class BlockCopy(Copy):
    """Copies one block to another, in every layer of a KV cache group."""

    group: int
    source: int
    destination: int


def attach_copies(step: object, copies: Sequence[Copy]) -> None:
    setattr(step, _ATTRIBUTE, copies)


def copies_for(step: object) -> Sequence[Copy]:
    return getattr(step, _ATTRIBUTE, ())
