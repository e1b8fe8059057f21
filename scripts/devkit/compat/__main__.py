"""Say whether the patches and launch rules fit a release of vllm-ascend or vllm, from its source.

It exits 0 if the release is compatible, 1 on drift, and 2 if there is no such release or it could
not be checked.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version
from pypi_simple import DigestMismatchError, NoSuchProjectError

from devkit.compat import traits
from devkit.compat.accept import accepted, checked_releases, is_a_version, record_as_checked
from devkit.compat.index import CouldNotCheck, latest, published
from devkit.compat.release import Release
from devkit.compat.report import Report
from devkit.compat.table import SUPPORT_PAGE, support_page
from devkit.compat.trees import NamedTree, commit_of, named_trees, package_at, record_as_named
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.discovery import discover, lock_path
from dsv4_patch.overlay.lock import read_lock, write_lock

# The first of each with a V4 model.
_FIRST_ASCEND, _FIRST_VLLM = Version("0.13.0rc3"), Version("0.20.0")


class Chosen(NamedTuple):
    release: Release
    # What the lock is to call a source tree, and its commit if that is known.
    tree_name: str | None = None
    commit: str | None = None


def main() -> int:
    patches, arguments = discover(), _arguments()
    try:
        chosen = _chosen(arguments)
        if arguments.accept:
            _accept(patches, chosen)
        lock, has_drift = read_lock(lock_path()), False
        for release, *_ in chosen:
            report = Report(patches, release, lock)
            print(json.dumps(report.as_json()) if arguments.json else "\n".join(report.lines()))
            has_drift |= bool(report.drifted)
            release.upstream.drop_syntax_trees()
    except (CouldNotCheck, OSError, DigestMismatchError, NoSuchProjectError) as error:
        print(f"\ncompat: {error}", file=sys.stderr)
        return 2
    return int(has_drift)


def _arguments() -> argparse.Namespace:
    command = argparse.ArgumentParser("scripts/compat", description=__doc__)
    which = command.add_mutually_exclusive_group()
    which.add_argument("release", nargs="?", help="a vllm-ascend version, or a source tree")
    which.add_argument("--latest", action="store_true", help="the newest of both projects")
    which.add_argument("--new", action="store_true", help="those not yet in docs/support.md")
    which.add_argument("--all", action="store_true", help="every release in docs/support.md")
    command.add_argument("--vllm", help="a vllm version or source tree, alone or as the partner")
    command.add_argument(
        "--clone",
        type=Path,
        help="a git clone of vllm-ascend: `release` is a commit or branch in it, and --all adds "
        "the images and branches in docs/support.md",
    )
    command.add_argument("--json", action="store_true", help="one line of JSON for each release")
    command.add_argument("--accept", action="store_true", help="record it in the lock")
    command.add_argument("--name", help="what the lock is to call a source tree or a commit")
    arguments = command.parse_args()
    is_single = bool(arguments.release or arguments.vllm)
    if is_single == (arguments.latest or arguments.new or arguments.all):
        command.error("give a release or --vllm, or else --latest, --new or --all")
    if arguments.name and not (arguments.accept and is_single):
        command.error("--name goes with --accept and one release")
    if arguments.name and is_a_version(arguments.name):
        command.error("--name must not look like a published release")
    if arguments.clone and not (arguments.release or arguments.all):
        command.error("--clone goes with a commit, a branch or --all")
    return arguments


def _chosen(arguments: argparse.Namespace) -> list[Chosen]:
    clone = arguments.clone
    if arguments.all:
        trees = named_trees().items() if clone else ()
        return [
            *(Chosen(Release.named(name)) for name in checked_releases()),
            *(_from_git(clone, tree.commit, tree.vllm, name) for name, tree in trees),
        ]
    if arguments.new:
        return [Chosen(release) for release in _unchecked()]
    if arguments.latest:
        return [Chosen(Release.named(str(latest("vllm-ascend")))), Chosen(Release(latest("vllm")))]
    if clone:
        return [_from_git(clone, arguments.release, arguments.vllm, arguments.name)]
    return [Chosen(Release.choose(arguments.release, arguments.vllm), arguments.name)]


def _from_git(clone: Path, revision: str, vllm: str | None, name: str | None) -> Chosen:
    commit = commit_of(clone, revision)
    return Chosen(Release.choose(str(package_at(clone, commit)), vllm), name, commit)


def _unchecked() -> list[Release]:
    checked = checked_releases()
    releases = [
        *(Release.named(str(each)) for each in published("vllm-ascend") if each >= _FIRST_ASCEND),
        *(Release(each) for each in published("vllm") if each >= _FIRST_VLLM),
    ]
    unchecked = [release for release in releases if release.name not in checked]
    print(f"{len(unchecked)} of {len(releases)} published releases are new\n", file=sys.stderr)
    return unchecked


def _accept(patches: Sequence[Patch], chosen: list[Chosen]) -> None:
    lock, trees = read_lock(lock_path()), named_trees()
    named = {_name_in_the_lock(each): each for each in chosen}
    for name, (release, _, commit) in named.items():
        is_same_tree = name in trees and trees[name] == (commit, str(release.vllm))
        lock = accepted(lock, patches, release, name, release.is_published or is_same_tree)
    write_lock(lock_path(), lock)
    for name, (release, _, commit) in named.items():
        traits.record(name, release)
        if release.is_published:
            record_as_checked(release)
        elif commit:
            record_as_named(name, NamedTree(commit, str(release.vllm)))
    SUPPORT_PAGE.write_text(support_page(patches, lock))


def _name_in_the_lock(chosen: Chosen) -> str:
    if chosen.release.is_published:
        return chosen.release.name
    if not chosen.tree_name:
        raise CouldNotCheck("a source tree needs a --name to go by in the lock")
    return chosen.tree_name


if __name__ == "__main__":
    raise SystemExit(main())
