"""Decides from upstream's source alone whether a patch fits."""

import ast
from enum import Enum
from typing import NamedTuple

from dsv4_patch.overlay.declaration import Patch, Symbol
from dsv4_patch.overlay.fingerprint import fingerprint
from dsv4_patch.overlay.lock import Lock
from dsv4_patch.overlay.source import Upstream, installed_version


class State(Enum):
    APPLIED = "applied"
    PENDING = "pending"
    OFF = "off"
    NOT_NEEDED = "not-needed"
    UNVERIFIED = "unverified"
    DRIFTED = "drifted"
    OVERWRITTEN = "overwritten"


class Verdict(NamedTuple):
    state: State
    reason: str


def match(patch: Patch, upstream: Upstream, lock: Lock) -> Verdict:
    """PENDING means that it fits."""
    try:
        reason = why_not_needed(patch, upstream)
        if reason:
            return Verdict(State.NOT_NEEDED, reason)
        return _match_interfaces(patch, upstream) or _match_fingerprints(patch, upstream, lock)
    except SyntaxError as error:
        return _drifted(patch, f"{error.filename} cannot be parsed: {error.msg}")


def fingerprints(patch: Patch, upstream: Upstream) -> dict[str, str]:
    """A symbol that is missing has none."""
    found = {str(symbol): upstream.definitions(symbol) for symbol in patch.pinned}
    return {symbol: fingerprint(nodes) for symbol, nodes in found.items() if nodes}


def why_not_needed(patch: Patch, upstream: Upstream) -> str | None:
    for edit in patch.edits:
        package = edit.target.module.partition(".")[0]
        if package not in upstream.roots:
            return f"{package} is not installed"
    if patch.needed_with and not upstream.definitions(Symbol.parse(patch.needed_with)):
        return f"this release has no {patch.needed_with}"
    if patch.not_needed_with and upstream.definitions(Symbol.parse(patch.not_needed_with)):
        return f"this release has {patch.not_needed_with}"
    return None


def _match_interfaces(patch: Patch, upstream: Upstream) -> Verdict | None:
    for symbol, parameters in patch.interfaces.items():
        definitions = upstream.definitions(symbol)
        if not definitions:
            return _drifted(patch, f"{symbol} is missing")
        taken = {node.arg for node in ast.walk(definitions[-1]) if isinstance(node, ast.arg)}
        if lost := set(parameters) - taken:
            return _drifted(patch, f"{symbol} does not take {', '.join(sorted(lost))}")
    return None


def _match_fingerprints(patch: Patch, upstream: Upstream, lock: Lock) -> Verdict:
    if not patch.pinned:
        return Verdict(State.PENDING, "the interfaces that it uses are there")
    if not lock.get(patch.name):
        return _drifted(patch, "the lock has no fingerprints for it")
    found = fingerprints(patch, upstream)
    symbols = dict.fromkeys(map(str, patch.pinned))
    # All symbols must match one release: nobody has tested a mixture of two.
    changed, nearest = min(
        (
            ([s for s in symbols if s not in found or found[s] != fit.fingerprints.get(s)], fit)
            for fit in lock[patch.name]
        ),
        key=lambda candidate: (len(candidate[0]), not candidate[1].verified),
    )
    if changed:
        what = f"differs from {nearest.release}" if changed[0] in found else "is missing"
        more = f", and {len(changed) - 1} more" if changed[1:] else ""
        return _drifted(patch, f"{changed[0]} {what}{more}")
    if not nearest.verified:
        return Verdict(State.UNVERIFIED, f"its test has not run on {nearest.release}")
    return Verdict(State.PENDING, f"the source matches {nearest.release}")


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
    return Verdict(State.DRIFTED, reason)
