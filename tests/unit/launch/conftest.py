import shlex

import pytest

from dsv4_patch.checkpoint import Checkpoint
from dsv4_patch.launch.release import InstalledRelease
from dsv4_patch.launch.shell.facts import ScriptFacts
from dsv4_patch.launch.shell.interpreter import Script
from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.overlay.process import load_overlay
from dsv4_patch.overlay.source import Upstream


@pytest.fixture
def facts(tmp_path):
    """Builds the facts of a launch, on an install that has only the given modules."""

    def facts(flags="", model="", modules=None):
        for name, text in (modules or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        upstream = Upstream({name: tmp_path / name for name in ("vllm", "vllm_ascend")})
        (script := tmp_path / "run.sh").write_text(f"vllm serve {shlex.quote(str(model))} {flags}")
        (command,) = Script.read(script, {}).commands
        release, overlay = InstalledRelease(upstream), load_overlay({}, upstream)
        return ScriptFacts(Launch(command, ()), release, overlay, Checkpoint(model), None)

    return facts
