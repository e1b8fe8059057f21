"""Decides from upstream's source alone whether a patch fits."""

import ast
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from dsv4_patch.boot import WATCHED_PACKAGES
from dsv4_patch.overlay.declaration import Patch
from dsv4_patch.overlay.fingerprint import fingerprint
from dsv4_patch.overlay.lock import KnownFit, Lock
from dsv4_patch.overlay.seams import Seam
from dsv4_patch.overlay.source import Upstream, installed_version


class State(Enum):
    APPLIED = "applied"
    PENDING = "pending"
    OFF = "off"
    NOT_NEEDED = "not-needed"
    UNSUPPORTED = "unsupported"
    UNVERIFIED = "unverified"
    DRIFTED = "drifted"
    OVERWRITTEN = "overwritten"


class Verdict(NamedTuple):
    state: State
    reason: str
    # The patch is applied, and its probe then decides whether the server goes on.
    awaits_probe: bool = False
    # The cause is upstream's code, and not the settings or the overlay's own install.
    is_unknown_build: bool = False


def unknown_build(reason: str) -> Verdict:
    return Verdict(State.DRIFTED, reason, is_unknown_build=True)


def match(patch: Patch, upstream: Upstream, lock: Lock) -> Verdict:
    """Compares a patch with upstream's source. The state is PENDING if the patch fits."""
    if patch.load_error:
        return Verdict(State.DRIFTED, patch.load_error)
    try:
        if verdict := left_out(patch, upstream):
            return verdict
        for _, problem in broken_interfaces(patch, upstream):
            return _drifted(patch, problem)
        verdict = _match_fingerprints(patch, upstream, lock)
    except SyntaxError as error:
        return _drifted(patch, f"{error.filename} cannot be parsed: {error.msg}")
    is_decided = bool(patch.pinned) and verdict.state in (State.PENDING, State.NOT_NEEDED)
    if patch.probe and not is_decided:
        return Verdict(State.PENDING, "it waits for its probe at start-up", awaits_probe=True)
    return verdict


def fingerprints(patch: Patch, upstream: Upstream) -> dict[str, str]:
    """Returns the fingerprint of each pinned symbol that this release has."""
    found = filter(None, map(upstream.find, patch.pinned))
    return {str(symbol): fingerprint(upstream.definitions(symbol)) for symbol in found}


def changed_seams(patch: Patch, found: dict[str, str], fit: KnownFit) -> list[Seam]:
    def differs(seam: Seam) -> bool:
        places = [str(place) for place in seam.places]
        is_lost = not seam.is_optional and found.keys().isdisjoint(places)
        return is_lost or any(found.get(each) != fit.fingerprints.get(each) for each in places)

    return [seam for seam in dict.fromkeys(patch.pinned) if differs(seam)]


def broken_interfaces(patch: Patch, upstream: Upstream) -> Iterator[tuple[Seam, str]]:
    for seam, parameters in patch.interfaces.items():
        symbol = upstream.find(seam)
        if symbol:
            definition = upstream.definitions(symbol)[-1]
            taken = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
            if lost := set(parameters) - taken:
                yield seam, f"{symbol} does not take {', '.join(sorted(lost))}"
        elif not seam.is_optional:
            yield seam, f"{seam} is missing"
    for edit in patch.edits:
        # A probe can stand in for a pin's fingerprint, but not for the target itself.
        if edit.key is None and not (edit.seam.is_optional or upstream.find(edit.seam)):
            yield edit.seam, f"{edit.seam} is missing"
    for statement in patch.statements:
        if not upstream.shows(statement):
            yield statement.seam, f"it relies on {statement}, which is not there"


def left_out(patch: Patch, upstream: Upstream) -> Verdict | None:
    """Returns NOT_NEEDED or UNSUPPORTED, if the source gives evidence for either."""
    for distribution in patch.releases:
        package = distribution.replace("-", "_")
        if package in WATCHED_PACKAGES and package not in upstream.roots:
            return Verdict(State.NOT_NEEDED, f"{distribution} is not installed")
    kinds = {State.UNSUPPORTED: patch.unsupported_if, State.NOT_NEEDED: patch.not_needed_if}
    for state, all_evidence in kinds.items():
        for evidence in all_evidence:
            if all(map(upstream.shows, evidence.conditions)):
                return Verdict(state, evidence.conclusion)
    return None


def is_meant_for(patch: Patch, upstream: Upstream) -> bool:
    """Whether the build is of the kind that the patch is for, even if its pins differ."""
    if patch.load_error or left_out(patch, upstream):
        return False
    return all(map(upstream.shows, patch.statements))


def _match_fingerprints(patch: Patch, upstream: Upstream, lock: Lock) -> Verdict:
    if not patch.pinned:
        return Verdict(State.PENDING, "the code that it relies on is there")
    if not lock.get(patch.name):
        return _drifted(patch, "the lock has no fingerprints for it")
    found = fingerprints(patch, upstream)
    # All symbols must match one release: nobody has tested a mixture of two.
    changed, nearest = min(
        ((changed_seams(patch, found, fit), fit) for fit in reversed(lock[patch.name])),
        key=lambda candidate: (len(candidate[0]), not candidate[1].verified),
    )
    if changed:
        symbol = upstream.find(changed[0])
        what = f"{symbol} differs from {nearest}" if symbol else f"{changed[0]} is missing"
        more = f", and {len(changed) - 1} more" if changed[1:] else ""
        return _drifted(patch, what + more)
    if not nearest.verified:
        reason = f"its test has not run on {nearest}"
        return Verdict(State.UNVERIFIED, reason, is_unknown_build=True)
    return Verdict(State.PENDING, f"the source matches {nearest}")


def _drifted(patch: Patch, reason: str) -> Verdict:
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    for distribution, specifier in patch.releases.items():
        version = installed_version(distribution)
        try:
            is_listed = SpecifierSet(specifier, prereleases=True).contains(Version(version or ""))
        except InvalidVersion:
            continue
        if not is_listed:
            reason += f" (the patch is for {distribution}{specifier}, and this is {version})"
    return unknown_build(reason)
