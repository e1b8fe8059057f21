import json

from devkit.models import FLASH_SIZES
from dsv4_patch.checkpoint import Checkpoint
from dsv4_patch.checkpoint.config import valid_keys, wrong_types
from dsv4_patch.checkpoint.errors import BadFile, MissingShards
from support.doctor import EXPERT, GATE, MTP, SHARDS, write_headers, write_shard


def test_names_come_from_every_shard_or_from_none(tmp_path):
    for name in ("a", "b"):
        write_shard(tmp_path / f"{name}.safetensors", {name: "BF16"})
    assert Checkpoint(tmp_path).tensor_names == {"a", "b"}
    (tmp_path / "c.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert Checkpoint(tmp_path).tensor_names == set()


def test_a_shard_that_the_index_does_not_list_still_counts(tmp_path):
    index = {"weight_map": dict.fromkeys((EXPERT, GATE), SHARDS[0])}
    (write_headers(tmp_path) / "quant.safetensors.index.json").write_text(json.dumps(index))
    assert Checkpoint(tmp_path).tensor_names == {EXPERT, GATE, *MTP}


def test_damage_is_listed_by_type_and_the_rest_is_still_read(tmp_path):
    (write_headers(tmp_path) / SHARDS[1]).unlink()
    (tmp_path / "config.json").write_text("[]")
    checkpoint = Checkpoint(tmp_path)
    assert [type(each) for each in checkpoint.json_errors] == [BadFile]
    assert [type(each) for each in checkpoint.shards.errors] == [MissingShards]
    assert (checkpoint.config, checkpoint.number_format.name) == ({}, "ModelSlim W8A8_DYNAMIC")


def test_only_the_config_is_fetched_from_a_hub():
    asked = []

    def download(model, name):
        asked.append((model, name))
        return json.dumps(FLASH_SIZES).encode()

    checkpoint = Checkpoint("an-org/a-model", download)
    assert (checkpoint.config, checkpoint.tensor_names) == (FLASH_SIZES, set())
    assert (checkpoint.json_errors, checkpoint.is_rotated) == ([], False)
    assert asked == [("an-org/a-model", "config.json")]


def test_the_config_may_be_in_another_folder(tmp_path):
    weights = write_headers(tmp_path / "weights", {"from": "weights"})
    other = write_headers(tmp_path / "other", {"from": "other"}, drafter=())
    checkpoint = Checkpoint(weights, config_location=other)
    assert checkpoint.config == {"from": "other"}
    assert set(MTP) < checkpoint.tensor_names


def test_mistyped_values_are_named_and_left_out():
    config = {"o_groups": "8", "head_dim": 512.0, "rope_scaling": None, "other": "8"}
    assert wrong_types(config) == {"o_groups": "a whole number"}
    assert valid_keys(config) == {"head_dim": 512, "other": "8"}
