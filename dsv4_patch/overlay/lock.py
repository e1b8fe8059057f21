"""The fingerprints that each patch is known to fit, by release. `scripts/compat` writes them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class KnownFit:
    releases: list[str]
    # Whether the patch's stock-failing test has run on this very source.
    verified: bool
    fingerprints: dict[str, str]

    def __str__(self) -> str:
        others = len(self.releases) - 1
        return self.releases[0] + (f" (and {others} more)" if others else "")


Lock = dict[str, list[KnownFit]]


def read_lock(path: Path) -> Lock:
    stored = json.loads(path.read_bytes())
    return {name: [KnownFit(**fit) for fit in fits] for name, fits in stored.items()}


def write_lock(path: Path, lock: Lock) -> None:
    stored = {name: [asdict(fit) for fit in fits] for name, fits in lock.items()}
    path.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")
