"""`doctor`'s checks of a checkpoint, which need no vllm."""

import json
import shutil

import pytest

from devkit.models import FLASH_SIZES, PRO_SIZES
from dsv4_patch.checkpoint import Checkpoint
from dsv4_patch.checkpoint.number_format import UNQUANTISED
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.tools.cli import main
from dsv4_patch.tools.doctor.card import find_card
from dsv4_patch.tools.doctor.memory import Sharding, weight_bytes
from support.doctor import DSPARK, EXPERT, GATE, SHARDS, write_headers, write_shard

FP8 = FLASH_SIZES | {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3"}}
QUAROT = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}


@pytest.fixture
def doctor(capsys):
    def doctor(folder, status, soc="A2"):
        given = ["doctor", "--only", "checkpoint", "--model", str(folder), "--soc", soc]
        assert main(given) == status
        return capsys.readouterr().out

    return doctor


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "is cut off: its last 1 bytes"),
        (lambda content: content[:20], "is cut off inside its header"),
        (lambda content: b"", "is cut off inside its header"),
        (lambda content: content + content, "longer than its header says"),
        (lambda content: bytes(len(content)), "has a damaged header"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda content: b"<html>Not found</html>", "is not a safetensors file"),
    ],
)
def test_a_damaged_shard_is_named(doctor, tmp_path, damage, cause):
    assert "0 errors, 0 warnings" in doctor(write_headers(tmp_path), 0)
    shard = tmp_path / SHARDS[1]
    shard.write_bytes(damage(shard.read_bytes()))
    (line,) = (each for each in doctor(tmp_path, 1).splitlines() if "ERROR" in each)
    assert SHARDS[1] in line
    assert cause in line


def test_a_missing_shard_is_found_by_its_number_or_by_the_index(doctor, tmp_path):
    (write_headers(tmp_path) / SHARDS[1]).unlink()
    assert f"1 of 2 shards are missing: {SHARDS[1]}" in doctor(tmp_path, 1)
    index = {"weight_map": {EXPERT: SHARDS[0], "lost": SHARDS[0], DSPARK[0]: "last.safetensors"}}
    (tmp_path / "quant_model_weights.safetensors.index.json").write_text(json.dumps(index))
    report = doctor(tmp_path, 1)
    assert "missing: last.safetensors" in report
    assert "their shards lack: lost" in report
    assert "its drafter is DSpark" in report


def test_the_drafter_goes_by_tensor_names_and_not_by_the_config(doctor, tmp_path):
    config = FLASH_SIZES | {"num_nextn_predict_layers": 1, "dsv4_reasoning_effort_profile": "0731"}
    assert "is DSpark" in doctor(write_headers(tmp_path, config, drafter=DSPARK), 0)
    assert "no drafter" in doctor(write_headers(tmp_path, config, drafter=()), 0)
    report = doctor(write_headers(tmp_path, config | {"dspark_block_size": 5}), 0)
    assert "is MTP" in report


def test_a_revision_that_cannot_be_told_is_an_error(doctor, tmp_path):
    folder = write_headers(tmp_path / "model", FLASH_SIZES | {"dspark_block_size": 5})
    assert "set VLLM_ASCEND_DSV4_REVISION=0731" in doctor(folder, 1)
    assert "revision is 0731" in doctor(folder.rename(tmp_path / "DeepSeek-V4-Flash-0731"), 0)


def test_modelslim_goes_by_each_tensors_entry(doctor, tmp_path):
    config = FLASH_SIZES | {"expert_dtype": "fp4"}
    assert "ModelSlim W4A8" in doctor(write_headers(tmp_path, config, "W4A8_DYNAMIC"), 0)
    (tmp_path / "quant_model_description.json").unlink()
    assert "quant_model_description.json is missing" in doctor(tmp_path, 1)


@pytest.mark.parametrize(("dtype", "name"), [("I8", "FP4 experts"), ("F8_E4M3", "FP8 experts")])
def test_official_weights_are_told_without_expert_dtype(doctor, tmp_path, dtype, name):
    write_headers(tmp_path, FP8, kind=None, dtypes={EXPERT: dtype})
    for soc in ("A2", "A3"):
        assert f"{name}, which an {soc} cannot run" in doctor(tmp_path, 1, soc)
    assert name in doctor(tmp_path, 0, "A5")


@pytest.mark.parametrize("how", [{"dtypes": {GATE: "I8"}}, {GATE: "W8A8_DYNAMIC"}])
def test_a_quantised_router_gate(doctor, tmp_path, how):
    assert "the router gate is quantised" in doctor(write_headers(tmp_path, **how), 1)


def test_the_quarot_file_is_no_error_as_the_target_never_needs_it(doctor, tmp_path):
    assert "quarot.safetensors cannot be read" in doctor(
        write_headers(tmp_path, optional=QUAROT), 0
    )
    write_shard(tmp_path / "optional/quarot.safetensors", {"global_rotation": "F32"}, (4096, 4096))
    assert "is whole" in doctor(tmp_path, 0)
    assert "does not declare" in doctor(write_headers(tmp_path, optional={}), 0)


@pytest.mark.parametrize("text", ["", '{"a": ', "[]"])
def test_a_bad_config_is_named(doctor, tmp_path, text):
    (write_headers(tmp_path) / "config.json").write_text(text)
    assert "config.json is" in doctor(tmp_path, 1)


def test_a_mistyped_value_in_the_config_is_named(doctor, tmp_path):
    report = doctor(write_headers(tmp_path, FLASH_SIZES | {"hidden_size": "4096"}), 0)
    assert "hidden_size in config.json is not a whole number" in report


def test_a_rule_that_fails_is_reported_as_our_bug(doctor, tmp_path, monkeypatch):
    monkeypatch.setattr("dsv4_patch.launch.rules.checkpoint.detect_revision", None)
    report = doctor(write_headers(tmp_path), 0)
    assert "the check revision failed with TypeError" in report
    assert "a bug in dsv4-patch" in report
    assert "its drafter is MTP" in report


def test_a_path_that_is_no_folder_cannot_be_run(doctor, tmp_path):
    assert doctor(tmp_path / "absent", 2) == ""


def test_weights_come_to_the_published_numbers_of_parameters():
    for config, published in ((FLASH_SIZES, 284e9), (PRO_SIZES, 1.6e12)):
        parameters = weight_bytes(config, UNQUANTISED, Sharding()) / 2
        assert parameters == pytest.approx(published, rel=0.02)


def test_the_card_is_found_on_the_bus_before_the_image_is_asked(tmp_path, monkeypatch):
    monkeypatch.setenv("SOC_VERSION", "ascend910b1")
    assert find_card(None, Upstream({}), tmp_path).family == "A2"
    (tmp_path / "0000:c1:00.0").mkdir()
    for name, value in (("vendor", "0x19e5\n"), ("device", "0xd803\n")):
        (tmp_path / "0000:c1:00.0" / name).write_text(value)
    assert find_card(None, Upstream({}), tmp_path).family == "A3"


def test_published_configs(outside_data, tmp_path):
    for path in (outside_data / "configs").glob("*.config.json"):
        shutil.copyfile(path, tmp_path / "config.json")
        stored = Checkpoint(tmp_path).number_format
        assert stored.is_fp8_or_fp4
        assert ("NVFP4" in stored.name) == ("NVFP4" in path.name)
        assert ("nothing here says" in stored.name) == ("expert_dtype" not in path.read_text())
