"""What a step must not do, on each release's own worker."""

import json
from pathlib import Path

import pytest

from devkit.models import FLASH_CACHES
from devkit.server import FORK
from devkit.twin import TOLERANCE, random_prompts
from support.launching import PATCHED, execute, without
from support.twin import PAGED

pytestmark = pytest.mark.releases(">=0.13.0rc3")

LAYERS = 5


@pytest.fixture(scope="module")
def server(twin):
    with twin((*PAGED, "--max-model-len", "256")) as server:
        yield server


def test_an_idle_data_parallel_engines_dummy_step_writes_no_row(stack, server):
    def changed_after_a_request():
        server.generate(random_prompts(126), 3, cache_salt=next(salts))
        return int(server.probe("slots_that_a_dummy_step_changes")[0])

    salts = iter("ab")
    assert changed_after_a_request() == 0
    server.probe("undo", "dummy-steps")
    is_faulty = stack.is_rc3 or (stack.since(23) and not stack.since(26))
    assert (changed_after_a_request() > 0) == is_faulty


@pytest.mark.releases("==0.30.0rc2")
@pytest.mark.parametrize(("is_v2", "expected"), [(False, [-1]), (True, [7])], ids=["V1", "V2"])
def test_only_the_v1_runner_is_cleared_before_a_dummy_step(stack, tmp_path, is_v2, expected):
    layers = {"num_hidden_layers": LAYERS, "compress_ratios": [0, 0, 4, 128, 4, 0]}
    (tmp_path / "config.json").write_text(json.dumps(FLASH_CACHES | layers))
    command = (stack.image.python, Path(__file__).parent / "in_stack/dummy_step.py", tmp_path)
    execute(stack.image, *command, **PATCHED | FORK, VLLM_USE_V2_MODEL_RUNNER=str(int(is_v2)))
    found = json.loads((tmp_path / "found.json").read_text())
    assert found == {"is_v2": is_v2, "state": "applied", "with": expected, "without": [7]}


@pytest.mark.releases("==0.26.0rc1")
def test_a_pipeline_waits_for_a_chunked_prompts_first_token(twin):
    # Each stage needs every kind of layer.
    layers = '{"num_hidden_layers": 8, "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 0]}'
    flags = (*PAGED, "--max-model-len", "512", "--max-num-batched-tokens", "160", "-pp", "2")

    def replies(variables, *more):
        with twin((*flags, *more), variables, written_with=("--config", layers)) as server:
            return server.complete(random_prompts(201, 30, 350), 8)["choices"]

    expected = replies(PATCHED, "--no-async-scheduling")
    assert replies(PATCHED) == expected != replies(without("pipeline-fence"))


@pytest.mark.verifies("residual-clones")
def test_the_residual_is_not_copied_and_nothing_changes(server, oracle):
    def run_and_clones():
        run = server.generate(random_prompts(20), 3)
        return run, server.probe("launches")[0]["steps"][-1]["launches"].get("clone", 0)

    server.probe("count_launches")
    patched, clones = run_and_clones()
    server.probe("undo", "residual-clones")
    stock, stocks_clones = run_and_clones()
    assert stocks_clones - clones == 2 * LAYERS
    assert oracle.difference(patched, stock).worst == 0
    assert oracle.logit_error(server.checkpoint, patched).worst < TOLERANCE
