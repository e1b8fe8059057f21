"""Lets the tests write their results into the lock, and run with another lock."""

import os
from collections import defaultdict
from dataclasses import replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from devkit.compat.accept import without
from devkit.compat.table import SUPPORT_PAGE, support_page
from devkit.image import OTHER_LOCK
from devkit.stacks import stack_sources
from dsv4_patch.overlay.discovery import discover, lock_path
from dsv4_patch.overlay.lock import Verification, read_lock, write_lock
from dsv4_patch.overlay.matching import fingerprints, left_out
from dsv4_patch.overlay.source import Upstream

VERIFIES = "verifies"


def use_another_lock_if_asked(config):
    name, is_recording = config.getoption("--leave-out"), config.getoption("--record")
    if not (name or is_recording):
        return
    lock = read_lock(lock_path())
    if name and not any(name in fit.releases for fits in lock.values() for fit in fits):
        raise pytest.UsageError(f"the lock has no release {name}")
    folder = TemporaryDirectory(prefix="dsv4-lock-")
    config.add_cleanup(folder.cleanup)
    os.environ[OTHER_LOCK] = str(path := Path(folder.name, "lock.json"))
    write_lock(path, leaving_out(lock, name) if name else trusting(lock))


def leaving_out(lock, name):
    """A patch with a probe also loses the releases with the same code, so that its probe runs."""
    probed = {patch.name for patch in discover() if patch.probe}
    return {
        patch: without(
            [fit for fit in fits if patch not in probed or name not in fit.releases], name
        )
        for patch, fits in lock.items()
    }


def trusting(lock):
    """An unverified patch would stay off, so its test could never pass."""
    on_trial = [Verification("", "", "")]
    return {
        patch: [replace(fit, verified=on_trial) for fit in fits] for patch, fits in lock.items()
    }


class Recorder:
    """Records a patch for a stack if all its tests pass there, and removes the record if not."""

    def __init__(self, tree_name):
        self._tree_name = tree_name
        self._passed, self._failed = defaultdict(list), set()

    def pytest_runtest_logreport(self, report):
        for key in (tuple(value) for name, value in report.user_properties if name == VERIFIES):
            if report.failed:
                self._failed.add(key)
            elif report.passed and report.when == "call":
                # xdist appends the test's group to its id.
                self._passed[key].append(report.nodeid.rpartition("@")[0] or report.nodeid)

    def pytest_terminal_summary(self, terminalreporter):
        patches, lock = {patch.name: patch for patch in discover()}, read_lock(lock_path())
        for name, stack in sorted(self._failed | self._passed.keys()):
            tests = [] if (name, stack) in self._failed else self._passed[name, stack]
            if outcome := self._record(lock, patches[name], stack, min(tests, default=None)):
                terminalreporter.write_line(f"{name} on {self._tree_name or stack}: {outcome}")
        write_lock(lock_path(), lock)
        SUPPORT_PAGE.write_text(support_page(list(patches.values()), lock))

    def _record(self, lock, patch, stack, test):
        release = self._tree_name or stack
        upstream = Upstream({n: root for n, root in stack_sources(stack).items() if root.exists()})
        if left_out(patch, upstream) or not patch.pinned:
            return None
        found = fingerprints(patch, upstream)
        for fit in lock.get(patch.name, []):
            if release in fit.releases and fit.fingerprints == found:
                others = [each for each in fit.verified if each.release != release]
                ours = [Verification(release, test, date.today().isoformat())] if test else []
                fit.verified[:] = sorted(others + ours)
                return "recorded" if test else "failed, so it has no record"
        return "not recorded, since the lock does not have this source: run scripts/compat --accept"
