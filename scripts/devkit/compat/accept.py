"""Records a release in the lock."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from devkit.compat.index import CouldNotCheck
from devkit.compat.release import Release
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.lock import KnownFit, Lock
from dsv4_patch.overlay.matching import broken_interfaces, fingerprints, left_out

_CHECKED = Path(__file__).with_name("releases.json")
# A wrong front-end patch shows in the reply, so it is accepted without a test run on that release.
# A wrong model, cache or proposer patch may not show.
_NEEDS_NO_EVIDENCE = ("frontend", "")


def checked_releases() -> dict[str, str | None]:
    """The published releases that have been accepted, oldest first, each with its V4 model."""
    return dict(json.loads(_CHECKED.read_bytes()))


def record_as_checked(release: Release) -> None:
    checked = checked_releases() | {release.name: release.model}
    in_order = {name: checked[name] for name in sorted(checked, key=age)}
    _CHECKED.write_text(json.dumps(in_order, indent=2) + "\n")


def age(name: str) -> tuple[int, Version]:
    """A sort key: vllm-ascend's releases come first, then vllm's, then source trees."""
    if "/" in name or not name.removeprefix("vllm-")[:1].isdigit():
        return 2, Version("0")
    return name.startswith("vllm-"), Version(name.removeprefix("vllm-").split()[0])


def accepted(
    lock: Lock, patches: Sequence[Patch], release: Release, name: str, verified: Collection[str]
) -> Lock:
    updated: Lock = {}
    for patch in patches:
        fits = [
            replace(fit, releases=[each for each in fit.releases if each != name])
            for fit in lock.get(patch.name, [])
        ]
        if not left_out(patch, release.upstream):
            fits = _with_release(fits, patch, release, name, patch.name in verified)
        if fits := [fit for fit in fits if fit.releases]:
            updated[patch.name] = sorted(fits, key=lambda fit: age(fit.releases[0]))
    return updated


def _with_release(
    fits: list[KnownFit], patch: Patch, release: Release, name: str, has_run: bool
) -> list[KnownFit]:
    upstream = release.upstream
    lost = [f"{s} is missing" for s in patch.pinned if not (s.is_optional or upstream.find(s))]
    lost += [problem for _, problem in broken_interfaces(patch, upstream)]
    if lost:
        raise CouldNotCheck(f"{patch.name} must be changed to fit {release}: {'; '.join(lost)}")
    found = fingerprints(patch, upstream)
    same = [fit for fit in fits if fit.fingerprints == found]
    needs_evidence = bool(patch.pinned) and patch.area not in _NEEDS_NO_EVIDENCE
    has_evidence = has_run or any(fit.verified for fit in same)
    releases = sorted([name, *(each for fit in same for each in fit.releases)], key=age)
    others = [fit for fit in fits if fit not in same]
    return [*others, KnownFit(releases, has_evidence or not needs_evidence, found)]
