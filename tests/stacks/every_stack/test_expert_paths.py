"""Checks the SwiGLU limit on the expert paths of an A3 and an A5. The twin's server is an A2."""

import json
from itertools import product
from pathlib import Path

import pytest

from devkit.models import TINY_LLAMA, TINY_V4, write_model
from devkit.server import FORK
from support.doctor import said
from support.launching import PATCHED, execute

pytestmark = pytest.mark.releases(">=0.20.2rc1")

SCRIPT = Path(__file__).with_name("in_stack") / "expert_paths.py"
DESCRIPTION = "quant_model_description.json"
FIXED, RIGHT_ON_STOCK = ["limited", "unlimited"], ["limited", "limited"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    for name, config in (("float", TINY_V4), ("llama", TINY_LLAMA)):
        (write_model(folder / name, config) / DESCRIPTION).unlink()
    for name, kind in (("w8a8", "W8A8_DYNAMIC"), ("float-experts", "FLOAT"), ("mx", "W8A8_MXFP8")):
        formats = {"layers.0.ffn.experts.0.w1.weight": kind, "layers.0.attn.wq_a.weight": "FLOAT"}
        # Without speculative decoding, the drafter's format does not count.
        formats["mtp.0.ffn.experts.0.w1.weight"] = "FLOAT"
        (write_model(folder / name, TINY_V4) / DESCRIPTION).write_text(json.dumps(formats))
    return folder


@pytest.fixture(scope="module")
def cards(stack, models):
    """Returns each path's outcome with the patch and without it, by card."""
    execute(stack.image, stack.image.python, SCRIPT, models, **PATCHED | FORK)
    return {card: json.loads((models / f"{card}.json").read_text()) for card in ("A3", "A5")}


def test_every_int8_path_of_an_a3_is_given_the_limit(stack, cards):
    assert cards["A3"]["fused"] == cards["A3"]["mc2 fused"] == RIGHT_ON_STOCK
    paths = ("unfused", "mc2 unfused", "a layer without the limit", "fused mc2")
    for path in (*paths, *(("mega moe",) if stack.since(25) else ())):
        assert cards["A3"][path] == FIXED, path
    assert cards["A3"]["another model"] == ["unlimited", "unlimited"]


def test_every_float_format_of_an_a5_is_limited(stack, cards):
    formats = {"W8A8_MXFP8": FIXED, "W4A4_MXFP4": FIXED}
    if stack.since(21):
        formats |= {"W8A8FP8_DYNAMIC": FIXED, "W4A8_MXFP": RIGHT_ON_STOCK}
    if stack.since(23):
        formats["W4A16_MXFP4"] = RIGHT_ON_STOCK if stack.since(28) else FIXED
    for name, expected in formats.items():
        assert cards["A5"][name] == cards["A5"][f"{name} with mc2"] == expected, name


@pytest.mark.parametrize("path", ["a changed path", "fused mc2 in bf16"])
def test_a_path_that_goes_unclamped_raises(cards, path):
    patched, _ = cards["A3"][path]
    assert "applies no SwiGLU limit" in patched
    assert "add routed-expert-limit to VLLM_ASCEND_DSV4_SKIP" in patched


def test_the_start_up_check_accepts_each_of_upstreams_methods_and_no_other(cards):
    assert cards["A3"]["every method"][0] is None
    assert "NewCommImpl has its own fused_experts" in cards["A3"]["a new method"][0]


@pytest.mark.releases("<0.24.0rc1")
def test_fused_mc2_mode_2_decodes_with_plain_mc2(cards):
    assert cards["A3"]["decode with mode 2"] == ["MC2", "FUSED_MC2"]


@pytest.mark.parametrize(
    ("path", "model", "setting"),
    [
        ("float weights", "float", 0),
        ("float experts", "float-experts", 0),
        ("int8 weights", "w8a8", 1),
        ("another model", "llama", 1),
    ],
)
def test_fused_mc2_is_off_for_float_experts(cards, doctor, models, path, model, setting):
    assert cards["A3"][f"{path} and fused mc2"] == [setting, 1]
    report = doctor("", """--additional-config '{"enable_fused_mc2": 1}'""", folder=models / model)
    assert ("is switched off" in said(report, "warning")) == (setting == 0)


def test_int8_experts_are_refused_on_an_a5_by_the_server_and_doctor(cards, doctor, models):
    cause = "an Ascend 950 has no op"
    patched, stock = cards["A5"]["int8 weights"]
    assert (cause in patched, stock) == (True, "starts")
    assert cards["A5"]["mx weights"] == ["starts", "starts"]
    for model, soc in product(("w8a8", "mx"), ("A3", "A5")):
        errors = said(doctor("", "", folder=models / model, soc=soc), "error")
        assert (cause in errors) == ((model, soc) == ("w8a8", "A5"))
