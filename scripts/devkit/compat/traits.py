"""Records what the launch rules' traits find in each release, and notices when that changes."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from devkit.compat.accept import age
from devkit.compat.release import Release
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.lock import Lock
from dsv4_patch.overlay.matching import fingerprints, left_out

_RECORD = Path(__file__).with_name("traits.json")


def found_in(release: Release) -> set[str]:
    return {trait.name for trait in Trait if trait.is_found(release.upstream)}


def recorded() -> dict[str, set[str]]:
    """The names of the traits that were found in each accepted release."""
    return {name: set(traits.split()) for name, traits in json.loads(_RECORD.read_bytes()).items()}


def record(name: str, release: Release) -> None:
    found = recorded() | {name: found_in(release)}
    lines = {each: " ".join(sorted(found[each])) for each in sorted(found, key=age)}
    _RECORD.write_text(json.dumps(lines, indent=2) + "\n")


def changes(release: Release, patches: Sequence[Patch], lock: Lock) -> Iterator[str]:
    """Describes each trait whose answer differs from that of the most similar accepted release."""
    records = recorded()
    try:
        found = found_in(release)
        name = release.name
        if name not in records:
            matches = _matching_patches(release, patches, lock)
            name = max(records, key=lambda n: (matches[n], -len(records[n] ^ found), age(n)))
    except SyntaxError as error:
        yield f"{error.filename} cannot be parsed: {error.msg}"
        return
    for trait in Trait:
        if trait.name in records[name] - found:
            yield f"{trait.name}: {name} has {trait.value}, and this release does not"
        elif trait.name in found - records[name]:
            yield f"{trait.name}: this release has {trait.value}, and {name} does not"


def _matching_patches(release: Release, patches: Sequence[Patch], lock: Lock) -> Counter[str]:
    """For each accepted release, how many patches pin the same code there as in this one."""
    matches: Counter[str] = Counter()
    for patch in patches:
        if not left_out(patch, release.upstream):
            found = fingerprints(patch, release.upstream)
            for fit in lock.get(patch.name, []):
                if fit.fingerprints == found:
                    matches.update(fit.releases)
    return matches
