"""Commits of vllm-ascend that no package index has, such as an image's or a branch's tip.

Their Python source is read from a clone that the caller provides. Nothing in it is built or run.
"""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

from devkit.cache import CACHE, cached
from devkit.compat.index import CouldNotCheck, unpack_sources

_NAMED = Path(__file__).with_name("trees.json")


class NamedTree(NamedTuple):
    commit: str
    vllm: str


def named_trees() -> dict[str, NamedTree]:
    return {name: NamedTree(**tree) for name, tree in json.loads(_NAMED.read_bytes()).items()}


def record_as_named(name: str, tree: NamedTree) -> None:
    trees = named_trees() | {name: tree}
    _NAMED.write_text(json.dumps({n: trees[n]._asdict() for n in sorted(trees)}, indent=2) + "\n")


def commit_of(clone: Path, revision: str) -> str:
    return _git(
        clone, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
    ).strip()


def package_at(clone: Path, commit: str) -> Path:
    def export(folder: Path) -> None:
        archive = folder / "archive.tar"
        paths = ("vllm_ascend", "Dockerfile")
        _git(clone, "archive", "--prefix=tree/", f"--output={archive}", commit, *paths)
        unpack_sources(archive, "vllm_ascend", folder, is_wheel=False)
        archive.unlink()

    return cached(CACHE / "sources" / f"vllm-ascend-{commit}", commit, export) / "vllm_ascend"


def _git(clone: Path, *arguments: str) -> str:
    done = subprocess.run(["git", "-C", clone, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise CouldNotCheck(f"git {' '.join(arguments)} failed in {clone}: {done.stderr.strip()}")
    return done.stdout
