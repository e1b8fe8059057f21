"""The machinery is tried on toy packages, which can drift and fail at will. Patches never are."""

import importlib
import sys
from textwrap import dedent

import pytest

from dsv4_patch import boot
from dsv4_patch.overlay import Patch, process
from dsv4_patch.overlay.lock import KnownFit, Verification
from dsv4_patch.overlay.matching import fingerprints
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.settings import SWITCH, Settings
from dsv4_patch.overlay.source import Upstream


class Toy:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._monkeypatch = monkeypatch
        self.patches = []
        self.lock = {}
        self.write("vllm.__init__", "")
        self.write("vllm_ascend.__init__", "")
        self.write("vllm.engine", "def step():\n    return 'stock'")

    def write(self, module, source):
        path = self._folder.joinpath(*module.split(".")).with_suffix(".py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(dedent(source))
        importlib.invalidate_caches()

    def patch(self, name="fix", **declared):
        defaults = {"releases": {}, "affects": lambda config: config == "v4"}
        patch = Patch(name, symptom="it hangs.", upstream="", delete_when="", **defaults | declared)
        self.patches.append(patch)
        return patch

    def wrapping(self, target="vllm.engine:step", name="fix", after=None, **declared):
        """A patch that adds its name to the target's result."""
        patch = self.patch(name, **declared)
        patch.wraps(target, after=after)(lambda stock, *args: f"{stock(*args)} {name}")
        return patch

    def known_fits(self, patch, release="1.0", verified=True):
        records = [Verification(release, "test_it", "2026-01-01")] if verified else []
        return [KnownFit([release], records, fingerprints(patch, Upstream.installed()))]

    def accept(self, *release, **verified):
        for patch in self.patches:
            self.lock.setdefault(patch.name, []).extend(
                self.known_fits(patch, *release, **verified)
            )

    def start(self, **variables):
        """What the .pth file and the first import of vllm do."""
        if not self.lock:
            self.accept()
        settings = Settings.read({SWITCH: "1", **variables}, self.patches)
        self.overlay = Overlay(self.patches, settings, Upstream.installed(), self.lock)
        self._monkeypatch.setattr(process, "current_overlay", lambda: self.overlay)
        boot.install("dsv4_patch.overlay.process:around_import")

    def verdict(self, index=0):
        state, reason, *_ = self.overlay.verdict(self.patches[index])
        return f"{state.value}: {reason}"


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Toy(tmp_path, monkeypatch)
    for name in [each for each in sys.modules if each.startswith("vllm")]:
        del sys.modules[name]
