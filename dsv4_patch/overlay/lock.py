"""The code that each patch is known to fit, and the tests that have shown it.

`scripts/compat --accept` writes the releases and fingerprints. `scripts/test --record` writes the
records of the tests.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Verification:
    """The record that a patch's test has passed on a release."""

    release: str
    # pytest's node id.
    test: str
    date: str


@dataclass(frozen=True)
class KnownFit:
    """Releases in which a patch's pins all have the same fingerprints."""

    releases: list[str]
    verified: list[Verification]
    fingerprints: dict[str, str]

    def __str__(self) -> str:
        others = len(self.releases) - 1
        return self.releases[0] + (f" (and {others} more)" if others else "")


Lock = dict[str, list[KnownFit]]


def read_lock(path: Path) -> Lock:
    return {
        name: [
            KnownFit(**fit | {"verified": [Verification(**each) for each in fit["verified"]]})
            for fit in fits
        ]
        for name, fits in json.loads(path.read_bytes()).items()
    }


def write_lock(path: Path, lock: Lock) -> None:
    stored = {name: [asdict(fit) for fit in fits] for name, fits in lock.items()}
    path.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")
