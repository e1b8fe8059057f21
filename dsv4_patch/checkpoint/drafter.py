"""Tells which drafter a V4 checkpoint has: an MTP head, DSpark stages or none."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

Drafter = Literal["mtp", "dspark"]
# The published DSpark checkpoints have this many stages.
DSPARK_STAGES = 3
# A drafter shares two tensors with the target model. A conversion may store copies of them.
MTP_COPIES = {"head.weight": "mtp.0.head.weight", "embed.weight": "mtp.0.emb.tok_emb.weight"}


def dspark_copies(stages: int) -> dict[str, str]:
    """The names of a DSpark drafter's copies, by the names of the target model's tensors."""
    return {"head.weight": f"mtp.{stages - 1}.head.weight", "embed.weight": "mtp.0.embed.weight"}


def drafter_of(config: Mapping[str, Any], tensors: Collection[str]) -> Drafter | None:
    """The drafter, by tensor names if any are known: DSpark's configs also claim an MTP layer."""
    if not tensors:
        return "dspark" if any(key.startswith("dspark_") for key in config) else "mtp"
    if any(".e_proj." in name for name in tensors):
        return "mtp"
    return "dspark" if any("markov" in name for name in tensors) else None


def missing_copies(tensors: Collection[str]) -> list[str]:
    """The drafter's copies of the embedding and the head that are not among `tensors`."""
    if not tensors or not (drafter := drafter_of({}, tensors)):
        return []
    copies = MTP_COPIES
    if drafter == "dspark":
        stages = (re.match(r"mtp\.(\d{1,4})\.", name) for name in tensors)
        copies = dspark_copies(1 + max((int(each[1]) for each in stages if each), default=0))
    return [name for name in copies.values() if name not in tensors]
