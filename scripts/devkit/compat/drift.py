"""Shows what has changed under a drifted patch."""

import ast
import difflib
from collections.abc import Iterator

from packaging.version import Version

from devkit.compat.accept import checked_releases
from devkit.compat.release import Release
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.lock import Lock
from dsv4_patch.overlay.matching import broken_interfaces, changed_seams, fingerprints
from dsv4_patch.overlay.seams import Seam


def diffs(patch: Patch, release: Release, lock: Lock) -> Iterator[str]:
    """Yields a diff for each changed symbol, against the release that differs in the fewest."""
    try:
        found = fingerprints(patch, release.upstream)
        broken = [seam for seam, _ in broken_interfaces(patch, release.upstream)]
    except SyntaxError:
        return
    published = checked_releases()
    candidates = [
        (Release.named(name), changed_seams(patch, found, fit))
        for fit in lock.get(patch.name, [])
        for name in fit.releases
        if name in published
    ]
    if not candidates:
        return
    nearest, changed = min(candidates, key=lambda each: (len(each[1]), _gap(each[0], release)))
    for seam in dict.fromkeys([*broken, *changed]):
        (old_title, old), (new_title, new) = _code(nearest, seam), _code(release, seam)
        yield "\n".join(difflib.unified_diff(old, new, old_title, new_title, lineterm=""))


def _gap(known: Release, release: Release) -> tuple[int, bool]:
    """How far apart two releases are. A source tree counts as newer than every release."""
    numbers = [
        each.vllm.major * 10**6 + each.vllm.minor * 10**3 + each.vllm.micro
        if isinstance(each.vllm, Version)
        else 10**9
        for each in (known, release)
    ]
    return abs(numbers[0] - numbers[1]), bool(known.vllm_ascend) != bool(release.vllm_ascend)


def _code(release: Release, seam: Seam) -> tuple[str, list[str]]:
    """A title and the symbol's code, normalised so that comments and layout do not show."""
    symbol = release.upstream.find(seam)
    if not symbol:
        return f"(missing from {release})", []
    text = "\n".join(map(ast.unparse, release.upstream.definitions(symbol)))
    return f"{symbol} in {release}", text.splitlines()
