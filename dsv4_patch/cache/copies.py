"""What the scheduler asks a worker to copy, in this order, before a step's forward pass."""

from typing import Any, NamedTuple


class BlockCopy(NamedTuple):
    group: int
    source: int
    destination: int


class RingCopy(NamedTuple):
    """Between a request's ring on 0.13.0rc3 and the fine blocks that hold a snapshot."""

    slot: int
    boundary: int
    blocks: tuple[int, ...]
    is_restore: bool


Copy = BlockCopy | RingCopy


def copies_for(step: Any) -> list[Copy]:
    """They travel as an attribute of vllm's SchedulerOutput."""
    return getattr(step, "dsv4_copies", [])
