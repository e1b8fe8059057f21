"""Records a stack's fingerprints in patches/lock.json."""

import argparse

from devkit.stacks import STACKS, stack_sources
from dsv4_patch.overlay.discovery import discover, lock_path
from dsv4_patch.overlay.lock import KnownFit, Lock, read_lock, write_lock
from dsv4_patch.overlay.matching import fingerprints, why_not_needed
from dsv4_patch.overlay.source import Upstream

# A wrong front-end patch shows in the reply. A wrong model, cache or proposer patch may not.
_NEEDS_NO_EVIDENCE = ("frontend",)


def relocked(lock: Lock, release: str, upstream: Upstream, verified: list[str]) -> Lock:
    updated: Lock = {}
    for patch in discover():
        known = lock.get(patch.name, [])
        fits = [fit for fit in known if fit.release != release]
        if patch.pinned and not why_not_needed(patch, upstream):
            found = fingerprints(patch, upstream)
            if missing := {str(symbol) for symbol in patch.pinned} - set(found):
                raise SystemExit(f"{patch.name}: {release} has no {', '.join(sorted(missing))}")
            has_evidence = (
                patch.area in _NEEDS_NO_EVIDENCE
                or patch.name in verified
                or any(fit.verified and fit.fingerprints == found for fit in known)
            )
            fits.append(KnownFit(release, has_evidence, found))
        if fits:
            updated[patch.name] = sorted(fits, key=lambda fit: fit.release)
    return updated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", choices=STACKS)
    parser.add_argument(
        "--verified",
        nargs="+",
        default=[],
        choices=[patch.name for patch in discover()],
        metavar="PATCH",
        help="patches whose stock-failing test passes on this stack",
    )
    arguments = parser.parse_args()
    upstream = Upstream(stack_sources(arguments.stack))
    lock = relocked(read_lock(lock_path()), arguments.stack, upstream, arguments.verified)
    write_lock(lock_path(), lock)
    for name, fits in lock.items():
        if any(fit.release == arguments.stack and not fit.verified for fit in fits):
            print(f"{name} is unverified on {arguments.stack}, and stays off there")
