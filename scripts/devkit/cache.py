"""Folders under $XDG_CACHE_HOME that are built once and reused."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "dsv4-patch"


def with_our_packages(*more: Path) -> dict[str, str]:
    """The environment for another Python that is to import this checkout."""
    paths = (REPO, REPO / "scripts", *more, os.environ.get("PYTHONPATH", REPO))
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def digest(*parts: object, files: Iterable[Path] = ()) -> str:
    hasher = hashlib.sha256(repr(parts).encode())
    for path in sorted(files):
        hasher.update(str(path.relative_to(REPO)).encode() + b"\0" + path.read_bytes())
    return hasher.hexdigest()[:16]


def cached(folder: Path, recipe: str, build: Callable[[Path], None]) -> Path:
    """Return `folder`, building it afresh unless a finished build of this recipe is there."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    stamp = folder / ".recipe"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != recipe:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            stamp.write_text(recipe)
    return folder


@contextmanager
def step(title: str) -> Iterator[None]:
    """Show progress on stderr, which leaves stdout for a script's result."""
    print(f"  {title} ... ", end="", file=sys.stderr, flush=True)
    started = time.monotonic()
    yield
    print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)


def run(*command: str | Path, **variables: str) -> None:
    """Run a build command, showing its output only if it fails."""
    done = subprocess.run(
        command,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        words = " ".join(map(str, command))
        raise SystemExit(f"\n{done.stdout}\nThis failed with status {done.returncode}: {words}")
