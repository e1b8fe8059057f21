"""What `vllm serve` says, and refuses, as it starts."""

import re
import shutil

import pytest

from devkit.models import TINY_V4, write_model
from devkit.server import OVERLAY_ON, V4_FLAGS
from devkit.stacks import RC3, stack_sources
from support.launching import (
    OPT_IN,
    PATCHED,
    SMALL,
    STOCK,
    api,
    execute,
    failed_start,
    refusal,
    states_in,
)

FLAGS = (*SMALL, *V4_FLAGS)
WHEEL_FIX = "use the official image, or copy those folders from the sdist"


def copy_to_edit(folder, package):
    """A folder for PYTHONPATH, whose package then hides the stack's."""
    return shutil.copytree(stack_sources(RC3)[package], folder / package)


@pytest.fixture(scope="module")
def broken_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    package = copy_to_edit(folder, "vllm_ascend")
    for missing in ("transformers_utils", "models/layer"):
        shutil.rmtree(package / missing)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def drifted(tmp_path_factory):
    """A vllm whose chat completions reach the method that we wrap under another name."""
    folder = tmp_path_factory.mktemp("drifted")
    path = copy_to_edit(folder, "vllm") / "entrypoints/openai/serving_chat.py"
    source = path.read_text().replace("self._preprocess_chat(", "self._prepare(")
    alias = "OpenAIServingChat._prepare = inspect.unwrap(OpenAIServing._preprocess_chat)"
    path.write_text(f"{source}\nimport inspect\n{alias}\n")
    return {"PYTHONPATH": str(folder)}


def test_one_line_says_what_was_applied(production):
    (line,) = re.findall("dsv4-patch applied: .*", production.log.read_text())
    states = states_in(line)
    assert {"tokenizer-mode", "tool-parser", "reasoning-parser"} <= states["applied"]
    assert set(states) - {"unsupported"} == {"applied", "pending", "not-needed", "off"}
    assert states["off"] == OPT_IN


def test_the_revision_and_its_evidence_are_logged(synchronous):
    assert "0731 revision (from encoding/encoding_dsv4.py)" in synchronous.log.read_text()


@pytest.mark.parametrize(
    "variables", [PATCHED, pytest.param(STOCK, marks=pytest.mark.slow)], ids=["patched", "stock"]
)
def test_help_lists_the_mode_and_the_tool_parser(image, variables):
    shown = execute(image, *image.vllm, "serve", "--help=all", **variables).stdout
    listing = re.findall(r"(--[\w-]+) .*deepseek_v4", shown)
    assert sorted(listing) == (
        ["--tokenizer-mode", "--tool-call-parser"] if variables is PATCHED else []
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [V4_FLAGS[:2], V4_FLAGS[2:5], V4_FLAGS[5:]], ids=lambda flags: flags[0]
)
def test_stock_refuses_each_flag(image, v4, flags):
    log = failed_start(image, v4, (*SMALL, *flags), STOCK)
    assert re.search(r"Error: .*deepseek_v4", log)


@pytest.mark.verifies("v4-prerequisites")
def test_a_missing_variable_gets_one_line_with_the_fix(image, v4):
    assert refusal(image, v4, FLAGS, OVERLAY_ON).endswith("export USE_MULTI_BLOCK_POOL=1")


@pytest.mark.slow
@pytest.mark.parametrize("variables", [PATCHED, OVERLAY_ON], ids=["with", "without the variable"])
def test_the_broken_wheel_gets_one_line_with_the_fix(image, v4, broken_wheel, variables):
    assert WHEEL_FIX in refusal(image, v4, FLAGS, variables | broken_wheel)


@pytest.mark.slow
def test_on_stock_both_end_in_a_traceback_with_no_fix(image, v4, broken_wheel):
    for variables, symptom in (
        ({}, "model type `deepseek_v4` but Transformers does not recognize"),
        (STOCK | broken_wheel, "No module named 'vllm_ascend.models.layer'"),
    ):
        log = failed_start(image, v4, SMALL, variables)
        assert "Traceback" in log
        assert symptom in log
        assert not re.search("USE_MULTI_BLOCK_POOL|sdist", log)


@pytest.mark.slow
def test_a_drifted_target_stops_a_v4_server_and_names_the_workaround(
    image, v4_with_template, drifted
):
    log = failed_start(image, v4_with_template, FLAGS, PATCHED | drifted)
    assert "Traceback" not in log
    (line,) = re.findall("dsv4-patch: this build is unknown.*", log)
    assert "chat-completions is drifted" in line
    assert "/v1/chat/completions does not get the overlay's prompt" in line
    assert line.endswith("VLLM_ASCEND_DSV4_SKIP=chat-completions")
    assert (
        "waits for its probe" in execute(image, image.command, "status", **PATCHED | drifted).stdout
    )


@pytest.mark.slow
def test_the_workaround_starts_it_and_other_models_need_none(
    image, v4_with_template, llama, drifted
):
    skip = {"VLLM_ASCEND_DSV4_SKIP": "chat-completions"}
    launches = ((v4_with_template, FLAGS, PATCHED | skip), (llama, SMALL, OVERLAY_ON))
    for model, flags, variables in launches:
        with api(image, model, flags, variables | drifted) as server:
            assert server.turn("up").content == "up"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "setting", "said"),
    [
        ({}, "june", "VLLM_ASCEND_DSV4_REVISION is 'june', but must be preview or 0731"),
        ({"dsv4_reasoning_effort_profile": "x"}, "", "dsv4_reasoning_effort_profile is 'x'"),
        ({"dspark_block_size": 5}, "", "set VLLM_ASCEND_DSV4_REVISION=0731"),
    ],
    ids=["variable", "config", "unknown"],
)
def test_a_bad_revision_stops_the_start(image, tmp_path, config, setting, said):
    model = write_model(tmp_path, TINY_V4 | config)
    assert said in refusal(image, model, FLAGS, PATCHED | {"VLLM_ASCEND_DSV4_REVISION": setting})
