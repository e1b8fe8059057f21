"""Records a release in the lock."""

import json
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from devkit.compat.index import CouldNotCheck
from devkit.compat.release import Release
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.lock import KnownFit, Lock
from dsv4_patch.overlay.matching import broken_interfaces, fingerprints, left_out

_CHECKED = Path(__file__).with_name("releases.json")


def checked_releases() -> dict[str, str | None]:
    """The published releases that have been accepted, oldest first, each with its V4 model."""
    return dict(json.loads(_CHECKED.read_bytes()))


def record_as_checked(release: Release) -> None:
    checked = checked_releases() | {release.name: release.model}
    in_order = {name: checked[name] for name in sorted(checked, key=age)}
    _CHECKED.write_text(json.dumps(in_order, indent=2) + "\n")


def is_a_version(name: str) -> bool:
    return name.removeprefix("vllm-")[:1].isdigit()


def age(name: str) -> tuple[int, Version, str]:
    """A sort key: vllm-ascend's releases come first, then vllm's, then source trees."""
    if not is_a_version(name):
        return 2, Version("0"), name
    return name.startswith("vllm-"), Version(name.removeprefix("vllm-").split()[0]), name


def accepted(
    lock: Lock, patches: Sequence[Patch], release: Release, name: str, is_same_source: bool = True
) -> Lock:
    """Returns the lock with this release in it.

    `is_same_source` says that the name means the source that it meant before. The records of its
    tests then hold even if a patch's pins have changed.
    """
    updated: Lock = {}
    for patch in patches:
        fits = lock.get(patch.name, [])
        others = without(fits, name)
        if not left_out(patch, release.upstream):
            found = _checked_fingerprints(patch, release)
            valid = (fit for fit in fits if is_same_source or fit.fingerprints == found)
            records = [each for fit in valid for each in fit.verified if each.release == name]
            others = _joined(others, KnownFit([name], records if found else [], found))
        # Even an empty entry tells the overlay that the patch was shipped.
        updated[patch.name] = sorted(others, key=lambda fit: age(fit.releases[0]))
    return updated


def without(fits: list[KnownFit], name: str) -> list[KnownFit]:
    """Takes a release and the records of its tests out of a patch's entries."""
    return [
        KnownFit(
            releases, [each for each in fit.verified if each.release != name], fit.fingerprints
        )
        for fit in fits
        if (releases := [each for each in fit.releases if each != name])
    ]


def _checked_fingerprints(patch: Patch, release: Release) -> dict[str, str]:
    upstream = release.upstream
    lost = [f"{s} is missing" for s in patch.pinned if not (s.is_optional or upstream.find(s))]
    lost += [problem for _, problem in broken_interfaces(patch, upstream)]
    if lost:
        causes = "; ".join(dict.fromkeys(lost))
        raise CouldNotCheck(f"{patch.name} must be changed to fit {release}: {causes}")
    return fingerprints(patch, upstream)


def _joined(fits: list[KnownFit], new: KnownFit) -> list[KnownFit]:
    same = [new, *(fit for fit in fits if fit.fingerprints == new.fingerprints)]
    releases = sorted((each for fit in same for each in fit.releases), key=age)
    records = sorted(each for fit in same for each in fit.verified)
    return [
        *(fit for fit in fits if fit not in same),
        KnownFit(releases, records, new.fingerprints),
    ]
