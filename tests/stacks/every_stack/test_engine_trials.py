"""The trials at start-up see each fault where a release has it, and see its cure."""

import json
from pathlib import Path

import pytest

from devkit.models import FLASH_CACHES
from devkit.server import FORK, PREFIX_CACHE, mtp
from devkit.soak_plan import ASYNC
from support.launching import PATCHED, execute

pytestmark = pytest.mark.releases(">=0.20.2rc1")

FIVE_LAYERS = {"num_hidden_layers": 5, "compress_ratios": [0, 0, 4, 128, 4, 0]}
ANY_LENGTH = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
# The scratch objects must not depend on the server's limits.
SERVERS = {
    "long": ("--max-model-len", "1048576", "--max-num-batched-tokens", "8192", *ASYNC, *mtp(2)),
    "short": ("--max-model-len", "200", "--max-num-batched-tokens", "48", "--max-num-seqs", "1"),
}


@pytest.fixture(scope="module", params=SERVERS)
def found(stack, request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    (folder / "config.json").write_text(json.dumps(FLASH_CACHES | FIVE_LAYERS))
    size = "32" if request.param == "short" and stack.since(21) else "128"
    script = Path(__file__).parent / "in_stack/engine_trials.py"
    command = (script, folder, *SERVERS[request.param], "--block-size", size)
    execute(stack.image, stack.image.python, *command, **PATCHED | FORK | PREFIX_CACHE | ANY_LENGTH)
    return json.loads((folder / "found.json").read_text())


def outcome(trial):
    return trial["state"], trial["with"], trial["without"]


def test_surplus_blocks(stack, found):
    state, cured, stock = outcome(found["surplus-blocks"])
    if stack.since(26):
        assert (state, cured, stock) == ("not-needed", None, None)
    else:
        assert (state, cured) == ("applied", None)
        assert "comes with blocks for" in stock


def test_compressed_hashes(stack, found):
    faulty = ("applied", None, "a hit has blocks of another prompt")
    fixed = ("not-needed", None, None)
    assert outcome(found["compressed-hashes"]) == (fixed if stack.since(21) else faulty)


@pytest.mark.releases(">=0.20.2rc1,<0.25.1rc1,!=0.23.0")
def test_async_window(found):
    fault = "a window is freed although the tokens after it may be rejected"
    assert outcome(found["async-window"]) == ("applied", None, fault)


def test_partial_blocks(found):
    assert outcome(found["partial-blocks"]) == ("applied", None, "a hit has 0 tokens, and not 640")


def test_they_are_quick_and_leave_the_engine_alone(found):
    applied = (each for each in found.values() if each.get("state") == "applied")
    assert sum(each["seconds"] for each in applied) < 0.5
    assert found["engine"] == {"usage": 0, "requests": 0}
