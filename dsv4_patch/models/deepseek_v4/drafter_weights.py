"""Filters for the stream of named weights that a drafter loads."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

Weight = TypeVar("Weight")

# The target's names for the weights of which DSpark may have its own versions.
_HEADS = ("embed.weight", "head.weight", "hc_head_fn", "hc_head_base", "hc_head_scale")


def with_missing_copies(
    weights: Iterable[tuple[str, Weight]], copies: Mapping[str, str]
) -> Iterator[tuple[str, Weight]]:
    """Yields all the weights, and then the target's weight for each copy that was not among them.

    `copies` maps the name of a target's weight to the name of the drafter's copy.
    """
    missing, originals = set(copies.values()), {}
    for name, weight in weights:
        missing.discard(name)
        if name in copies:
            originals[copies[name]] = weight
        yield name, weight
    yield from ((name, weight) for name, weight in originals.items() if name in missing)


def preferring_own_heads(weights: Iterable[tuple[str, Weight]]) -> Iterator[tuple[str, Weight]]:
    """Leaves out the target's embedding or head if the drafter's own has already come.

    A drafter that has none of its own still gets the target's.
    """
    own = set()
    for name, weight in weights:
        if name.startswith("mtp.") and (part := name.split(".", 2)[-1]) in _HEADS:
            own.add(part)
        if name not in own:
            yield name, weight
