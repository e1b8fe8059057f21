"""`residual-clones` recompiles upstream's source, so it must refuse source that it does not expect.

No release has such source, so the layer here is a toy. `test_twin_steps.py` runs the real ones.
"""

import importlib
import sys

import pytest

from dsv4_patch.overlay.lock import KnownFit, Verification
from dsv4_patch.overlay.matching import State, fingerprints
from dsv4_patch.overlay.overlay import Overlay
from dsv4_patch.overlay.settings import SWITCH, Settings
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.patches.kernels.residual_clones import patch

MODEL = "vllm_ascend.models.deepseek_v4"
LAYER = """
class DeepseekV2DecoderLayer:
    def hc_pre(self): ...
    def hc_post(self): ...
    def forward(self, hidden_states):
        {}
"""
CLONE = "residual = hidden_states.clone()"


class Streams:
    clones = 0

    def clone(self):
        self.clones += 1


@pytest.fixture
def layer_with(tmp_path, monkeypatch):
    def write(*statements):
        folder = tmp_path / "vllm_ascend/models"
        folder.mkdir(parents=True)
        for package in (folder, folder.parent):
            (package / "__init__.py").touch()
        (folder / "deepseek_v4.py").write_text(LAYER.format("; ".join(statements)))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(MODEL).DeepseekV2DecoderLayer

    yield write
    for name in [each for each in sys.modules if each.startswith("vllm_ascend")]:
        del sys.modules[name]


def apply_and_run(layer):
    """Applies the patch with the source's fingerprint accepted, so only its own check is left."""
    upstream = Upstream.installed()
    records = [Verification("1.0", "test_it", "2026-01-01")]
    lock = {patch.name: [KnownFit(["1.0"], records, fingerprints(patch, upstream))]}
    overlay = Overlay([patch], Settings.read({SWITCH: "1"}, [patch]), upstream, lock)
    overlay.synchronise()
    assert not overlay.stops_servers(patch)
    layer().forward(streams := Streams())
    return overlay.verdict(patch), streams.clones


def test_both_clones_are_removed(layer_with):
    verdict, clones = apply_and_run(layer_with(CLONE, CLONE))
    assert (verdict.state, clones) == (State.APPLIED, 0)


@pytest.mark.parametrize(
    ("statements", "found"),
    [(["kept = hidden_states.clone()"] * 2, 0), ([CLONE], 1), ([CLONE] * 3, 3)],
    ids=["renamed", "one fewer", "one more"],
)
def test_with_other_clones_the_patch_stays_off_and_says_why(layer_with, statements, found):
    verdict, clones = apply_and_run(layer_with(*statements))
    assert (verdict.state, clones) == (State.DRIFTED, len(statements))
    assert f"expected 2 lines `{CLONE}`, but found {found}" in verdict.reason


def test_another_plugins_wrapper_is_not_dropped(layer_with):
    layer = layer_with(CLONE, CLONE)

    def forward(self, hidden_states):
        return forward.__wrapped__(self, hidden_states)

    forward.__wrapped__, layer.forward = layer.forward, forward
    verdict, _ = apply_and_run(layer)
    assert (verdict.state, layer.forward) == (State.DRIFTED, forward)
    assert "other code has wrapped it" in verdict.reason
