"""What a worker of 0.13.0rc3 does with the kernels as it starts."""

import json
import re
import shutil

import pytest

from devkit.cache import REPO
from devkit.server import mtp
from devkit.twin import TOLERANCE, W8A8, fused_kernels, graph_mode, random_prompts
from support.launching import PATCHED, execute
from support.twin import EAGER, SIZES, twin_starter

pytestmark = pytest.mark.slow


@pytest.fixture
def twin(image, checkpoint):
    return twin_starter(image, checkpoint)


def verdicts(server):
    return dict(re.findall(r"dsv4-patch: kernel (\w+) is (.*)", server.server.log.read_text()))


def test_the_production_launch_replays_the_kernels_from_graphs(twin, oracle, cann, op_package):
    flags = (*SIZES, *W8A8, *mtp(1), "--async-scheduling", *graph_mode())
    flags += ("--max-num-batched-tokens", "256")
    variables = PATCHED | cann | {"PYTHONPATH": str(op_package)}
    variables["VLLM_ASCEND_DSV4_ENABLE"] += ",prefix-cache"
    with twin(flags, variables, ("--w8a8", "--quarot")) as server:
        run = server.generate(random_prompts(120, 140), 14)
    assert f"kernels come from {op_package}" in server.server.log.read_text()
    replays, launches = run.ranks[0]["events"]["graph replays"], run.ranks[0]["launches"]
    assert launches["hc_pre_norm"] >= 10 * replays > 0
    assert "npu_hc_pre" not in launches
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE
    assert oracle.draft_error(server.checkpoint, run).worst < TOLERANCE


def test_a_kernel_that_fails_in_one_rank_is_off_in_both(twin, oracle, cann, op_package, tmp_path):
    """The op package is damaged too, so the kernels must be compiled."""
    shutil.copytree(op_package, tmp_path, dirs_exist_ok=True)
    next(tmp_path.glob("*/hc_head*/kernel.npubin")).write_bytes(b"")
    faults = {
        "DSV4_TWIN_UNCOMPILABLE": "q_norm_rope",
        "DSV4_TWIN_WRONG": "kv_norm_rope_scatter",
        "DSV4_TWIN_SLOW": "output_unrope",
        "DSV4_TWIN_SLOW_WHEN_LARGE": "hc_pre_norm",
        "TRITON_ALWAYS_COMPILE": "1",
    }
    variables = PATCHED | cann | faults | {"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"}
    flags = (*EAGER, "--tensor-parallel-size", "2", "--enable-expert-parallel")
    flags += ("--max-num-batched-tokens", "256")
    with twin(flags, variables | {"PYTHONPATH": str(tmp_path)}) as server:
        run = server.generate(random_prompts(60), 4)
    said = verdicts(server)
    assert said["q_norm_rope"].startswith("off. In rank 1, it could not be compiled")
    assert said["kv_norm_rope_scatter"].startswith("off. In rank 1, it differs from stock")
    assert said["output_unrope"].startswith("off. In rank 1, it takes")
    assert said["hc_pre_norm"].startswith("on up to 4 tokens. In rank 1")
    assert re.search(r"is not loaded: hc_head\S+ is damaged", server.server.log.read_text())
    for rank in run.ranks:
        assert {"hc_pre_norm", "npu_hc_pre", "hc_head", "clamped_swiglu"} <= set(rank["launches"])
        assert not {"q_norm_rope", "kv_norm_rope_scatter", "output_unrope"} & set(rank["launches"])
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE


def test_without_triton_all_are_off(twin, oracle):
    with twin(EAGER, PATCHED | {"VLLM_ASCEND_DSV4_ENABLE": "fused-kernels"}) as server:
        run = server.generate(random_prompts(20), 2)
    assert {each.partition(":")[0] for each in verdicts(server).values()} == {
        "off. In rank 0, ModuleNotFoundError"
    }
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE


def test_the_bench_that_an_npu_would_run(image):
    few_tokens = (image.python, "-P", REPO / "scripts/devkit/kernel_times.py", "1", "2")
    printed = execute(image, *few_tokens, **PATCHED | fused_kernels()).stdout
    timed = json.loads(printed.splitlines()[-1])
    assert len(timed) == 8
    assert all("µs against stock's" in each["reason"] for each in timed.values()), timed
