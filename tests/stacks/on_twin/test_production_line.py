"""W8A8 with QuaRot, async scheduling and MTP, under torch.compile and with decode in graphs."""

import re

import pytest

from devkit.server import FORK, mtp
from devkit.twin import TOLERANCE, W8A8, graph_mode, random_prompts
from support.launching import PATCHED, run_python
from support.twin import BEFORE_BOUNDARIES, SIZES, TOKENS_TO_CROSS, drafts_that_a_profile_shows


@pytest.fixture(scope="module")
def server(twin):
    flags = (*SIZES, *W8A8, *mtp(1), "--async-scheduling", *graph_mode())
    with twin(flags, written_with=("--w8a8", "--quarot")) as server:
        yield server


@pytest.fixture(scope="module")
def run(server):
    server.probe("set_chunk", 384)
    return server.generate(random_prompts(*BEFORE_BOUNDARIES), TOKENS_TO_CROSS)


def test_logits_and_drafts_match_the_oracle(server, run, oracle):
    assert "torch.compile takes" in server.server.log.read_text()
    assert 0 < run.accepted < run.drafted
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE
    assert oracle.draft_error(server.checkpoint, run).worst < TOLERANCE


def test_every_decode_step_stays_in_its_graph(run):
    decode_steps = [step for step in run.steps if all(tokens <= 2 for _, tokens in step)]
    assert any(start % 128 == 126 for step in decode_steps for start, _ in step)
    assert run.ranks[0]["events"]["graph replays"] == len(decode_steps)


def test_a_profile_would_show_the_number_of_drafts(run):
    assert drafts_that_a_profile_shows(run) == 1


def test_the_worker_reports_every_patch_to_the_model_as_applied(server):
    (line,) = re.findall(r"dsv4-patch in rank 0, applied: ([^;\n]*)", server.server.log.read_text())
    assert {"swiglu-limit", "lossless-drafts", "draft-streams"} <= set(line.split(", "))


@pytest.mark.slow
def test_a_compile_cache_is_keyed_on_the_patches(image, checkpoint):
    source = """
        import sys
        from dsv4_patch.overlay.process import current_overlay
        from vllm.engine.arg_utils import EngineArgs

        config = EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_engine_config()
        keys = [config.compute_hash(), config.compute_hash()]
        for patch in ("swiglu-limit", "compile-cache", "window-rope"):
            current_overlay().undo(patch)
            keys.append(config.compute_hash())
        print(*keys)
    """
    shown = run_python(image, source, checkpoint(), **PATCHED | FORK).stdout
    keys = shown.splitlines()[-1].split()
    patched, again, one_patch_less, stock, stock_with_one_patch_less = keys
    assert patched == again
    assert len({patched, one_patch_less, stock}) == 3
    assert stock == stock_with_one_patch_less
