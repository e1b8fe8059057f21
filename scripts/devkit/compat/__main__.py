"""Say whether the patches and launch rules fit a release of vllm-ascend or vllm, from its source.

It exits 0 if the release is compatible, 1 on drift, and 2 if there is no such release or it could
not be checked.
"""

import argparse
import sys
from collections.abc import Sequence

from packaging.version import Version
from pypi_simple import DigestMismatchError, NoSuchProjectError

from devkit.compat import probes
from devkit.compat.accept import accepted, checked_releases, record_as_checked
from devkit.compat.drift import diffs
from devkit.compat.index import CouldNotCheck, latest, published
from devkit.compat.release import Release
from devkit.compat.table import SUPPORT_PAGE, support_page
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.discovery import discover, lock_path
from dsv4_patch.overlay.lock import read_lock, write_lock
from dsv4_patch.overlay.matching import State, match
from dsv4_patch.tools.report import table

# The first of each with a V4 model.
_FIRST_ASCEND, _FIRST_VLLM = Version("0.13.0rc3"), Version("0.20.0")


def main() -> int:
    patches = discover()
    arguments = _arguments(patches)
    try:
        releases = _releases(arguments)
        if arguments.accept:
            _accept(patches, releases, arguments)
        return max([_report(patches, release) for release in releases], default=0)
    except (CouldNotCheck, OSError, DigestMismatchError, NoSuchProjectError) as error:
        print(f"\ncompat: {error}", file=sys.stderr)
        return 2


def _arguments(patches: Sequence[Patch]) -> argparse.Namespace:
    command = argparse.ArgumentParser("scripts/compat", description=__doc__)
    which = command.add_mutually_exclusive_group()
    which.add_argument("release", nargs="?", help="a vllm-ascend version, or a source tree")
    which.add_argument("--latest", action="store_true", help="the newest of both projects")
    which.add_argument("--new", action="store_true", help="those not yet in docs/support.md")
    which.add_argument("--all", action="store_true", help="every release in docs/support.md")
    command.add_argument("--vllm", help="a vllm version or source tree, alone or as the partner")
    command.add_argument("--accept", action="store_true", help="record it in the lock")
    command.add_argument("--name", help="what the lock is to call a source tree")
    command.add_argument(
        "--verified",
        nargs="+",
        default=[],
        choices=[patch.name for patch in patches],
        metavar="PATCH",
        help="with --accept: patches whose stock-failing test has passed on this release",
    )
    arguments = command.parse_args()
    is_single = bool(arguments.release or arguments.vllm)
    if is_single == (arguments.latest or arguments.new or arguments.all):
        command.error("give a release or --vllm, or else --latest, --new or --all")
    if (arguments.verified or arguments.name) and not (arguments.accept and is_single):
        command.error("--verified and --name go with --accept and one release")
    return arguments


def _releases(arguments: argparse.Namespace) -> list[Release]:
    if arguments.all:
        return [Release.named(name) for name in checked_releases()]
    if arguments.new:
        return _unchecked()
    if arguments.latest:
        return [Release.named(str(latest("vllm-ascend"))), Release(latest("vllm"))]
    return [Release.choose(arguments.release, arguments.vllm)]


def _unchecked() -> list[Release]:
    checked = checked_releases()
    releases = [
        *(Release.named(str(each)) for each in published("vllm-ascend") if each >= _FIRST_ASCEND),
        *(Release(each) for each in published("vllm") if each >= _FIRST_VLLM),
    ]
    unchecked = [release for release in releases if release.name not in checked]
    print(f"{len(unchecked)} of {len(releases)} published releases are new\n")
    return unchecked


def _accept(
    patches: Sequence[Patch], releases: list[Release], arguments: argparse.Namespace
) -> None:
    lock = read_lock(lock_path())
    named = {
        each.name if each.is_published else f"tree {arguments.name}": each for each in releases
    }
    for name, release in named.items():
        if not (release.is_published or arguments.name):
            raise CouldNotCheck("a source tree needs a --name to go by in the lock")
        lock = accepted(lock, patches, release, name, arguments.verified)
    write_lock(lock_path(), lock)
    for name, release in named.items():
        probes.record(name, release)
        if release.is_published:
            record_as_checked(release)
    SUPPORT_PAGE.write_text(support_page(patches, lock))


def _report(patches: Sequence[Patch], release: Release) -> int:
    lock = read_lock(lock_path())
    verdicts = {patch: match(patch, release.upstream, lock) for patch in patches}
    rows = [
        (patch.name, "fits" if state is State.PENDING else state.value, reason)
        for patch, (state, reason, *_) in verdicts.items()
    ]
    model = f"the V4 model is {release.model}" if release.model else "it has no V4 model"
    print(f"{release}: {model}\n\n{table([('PATCH', 'VERDICT', 'WHY'), *rows])}\n")
    drifted = [patch for patch in patches if verdicts[patch].state is State.DRIFTED]
    for patch in drifted:
        for diff in diffs(patch, release, lock):
            print(f"{patch.name}:\n{diff}\n")
    if unverified := [name for name, verdict, _ in rows if verdict == State.UNVERIFIED.value]:
        print(f"Unverified, so they stay off there: {', '.join(unverified)}")
        print("Any of those that guards correctness stops the servers that need it.")
    names = [patch.name for patch in drifted]
    if changes := list(probes.changes(release, patches, lock)):
        print("The launch rules get other answers from this source:", *changes, sep="\n  ")
        print("If upstream has only reworded or moved these, update dsv4_patch/launch/probes.py.\n")
        names.append("launch rules")
    print(f"Drifted: {', '.join(names)}\n" if names else "Compatible\n")
    return bool(names)


if __name__ == "__main__":
    raise SystemExit(main())
