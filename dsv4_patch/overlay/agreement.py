"""Compares and combines what the processes of one server say about their patches."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from dsv4_patch.overlay.discovery import lock_path
from dsv4_patch.overlay.matching import State
from dsv4_patch.overlay.overlay import Overlay

_ADVICE = (
    "Every node needs the same image and the same dsv4-patch, and unless Ray starts its workers, "
    "the same VLLM_ASCEND_APPLY_DSV4_PATCH, VLLM_ASCEND_DSV4_ENABLE and VLLM_ASCEND_DSV4_SKIP"
)


@cache
def source_digest() -> str:
    """Hashes the overlay's own code, which can change while its version number stays."""
    folders = (Path(__file__).parents[1].resolve(), lock_path().parent.resolve())
    sources = {path.resolve().read_bytes() for folder in folders for path in folder.rglob("*.py")}
    return hashlib.sha256(b"\0".join(sorted(sources))).hexdigest()[:12]


def patch_set(overlay: Overlay) -> str:
    """Names this build and the patches that fit.

    The applied ones would not do, since processes import different targets.
    """
    names = (patch.name for patch in overlay.patches if overlay.fits(patch))
    return " ".join((source_digest(), *names))


def disagreement(patch_sets: Mapping[str, str | None]) -> str | None:
    """Describes the first difference between processes. One without the overlay maps to None."""
    known = {name: found.split() for name, found in patch_sets.items() if found}
    if not known:
        return None
    first, (digest, *patches) = next(iter(known.items()))
    for name in patch_sets:
        if name not in known:
            return f"{name} runs without the overlay, and {first} with it. {_ADVICE}"
        their_digest, *theirs = known[name]
        sides = ((first, set(patches) - set(theirs)), (name, set(theirs) - set(patches)))
        only = [f"only {who} has {', '.join(sorted(names))}" for who, names in sides if names]
        if only:
            return f"{first} and {name} have different patches: {'; '.join(only)}. {_ADVICE}"
        if their_digest != digest:
            return f"{first} and {name} have different builds of dsv4-patch. {_ADVICE}"
    return None


def states_in(overlay: Overlay) -> dict[str, str]:
    """Returns each patch's state in this process. One that is partly in place counts as applied."""
    states = {patch: overlay.verdict(patch).state for patch in overlay.patches}
    for patch, state in states.items():
        if state is State.PENDING and overlay.has_edits_in_place(patch):
            states[patch] = State.APPLIED
    return {patch.name: state.value for patch, state in states.items()}


def states_of_server(by_process: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Combines the states in several processes. What one of them has found out counts for all."""
    rank = {State.PENDING.value: 0, State.APPLIED.value: 1}
    return {
        name: max((each.get(name, state) for each in by_process), key=lambda s: rank.get(s, 2))
        for name, state in by_process[0].items()
    }
