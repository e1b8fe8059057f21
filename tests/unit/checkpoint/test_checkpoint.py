import json
import struct

import pytest

from dsv4_patch.checkpoint import (
    DESCRIPTION,
    ROTATION_FILE,
    drafter_obstacles,
    rotation_obstacles,
    tensor_names,
)
from dsv4_patch.launch.rc3.requirements import missing_mtp_copies, obstacles

FLASH = {"num_hidden_layers": 43, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}
MTP = {"mtp.0.e_proj.weight", "mtp.0.head.weight", "mtp.0.emb.tok_emb.weight"}
MARKOV = "mtp.2.markov_head.markov_w1.weight"
DSPARK = {"dspark_block_size": 5}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"expert_dtype": "fp4"},
        {"quantization_config": None},
        {"quantization_config": {"quant_method": "ascend", "layers.0.attn.wo_a.weight": "FLOAT"}},
        {"compress_ratios": [1, 1, *[4, 128] * 20, 4]},
        {"num_hidden_layers": 5, "compress_ratios": [0, 0, 4, 128, 4, 0, 0, 0]},
    ],
)
def test_what_can_run(change):
    assert list(obstacles(FLASH | change)) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"compress_ratios": [128, 128, *[4, 128] * 20, 4]}, "compress_ratios"),
        ({"compress_ratios": [0, 0, *[4, 128] * 20, 128]}, "compress_ratios"),
        ({"num_hidden_layers": 44}, "compress_ratios"),
        ({"index_topk": 1024}, "index_topk is 1024"),
        ({"sliding_window": 256}, "sliding_window is 256"),
        ({"quantization_config": {"quant_method": "fp8"}}, "FP8 or FP4"),
        (
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
            "FP8 or FP4",
        ),
        ({"quantization_config": {"groups": [{"num_bits": 4, "type": "float"}]}}, "FP8 or FP4"),
    ],
)
def test_what_cannot(change, cause):
    (obstacle,) = obstacles(FLASH | change)
    assert cause in obstacle


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({}, MTP, None),
        (DSPARK, MTP, None),
        ({}, set(), None),
        (DSPARK, set(), "DSpark"),
        ({}, {"mtp.2.markov_head.markov_w1.weight"}, "DSpark"),
        ({}, {"embed.weight"}, "no MTP head"),
        ({}, MTP - {"mtp.0.head.weight"}, "needs mtp.0.head.weight"),
    ],
)
def test_tensor_names_tell_the_drafter_before_the_config_does(config, tensors, cause):
    found = [*drafter_obstacles("mtp", config, tensors, False), *missing_mtp_copies(tensors)]
    assert [cause in each for each in found] == [True] * bool(cause)


@pytest.mark.parametrize(
    ("method", "tensors", "has_dspark", "cure"),
    [
        ("dspark", {"mtp.2.markov_head.markov_w1.weight"}, True, None),
        (
            "dspark",
            {"mtp.2.markov_head.markov_w1.weight"},
            False,
            "on vllm-ascend 0.26.0rc1 or later",
        ),
        ("mtp", {"mtp.2.markov_head.markov_w1.weight"}, True, 'use "method": "dspark"'),
        ("dspark", MTP, True, 'use "method": "mtp"'),
        ("dspark", MTP, False, 'use "method": "mtp"'),
        ("dspark", {"embed.weight"}, True, "remove --speculative-config"),
    ],
)
def test_the_cure_names_the_release_or_the_method(method, tensors, has_dspark, cure):
    found = drafter_obstacles(method, {}, tensors, has_dspark)
    assert [each.endswith(cure) for each in found] == [True] * bool(cure)


@pytest.mark.parametrize("evidence", [DESCRIPTION, ROTATION_FILE, None])
@pytest.mark.parametrize(
    ("tensors", "missing"),
    [
        (MTP, None),
        (set(), None),
        (MTP - {"mtp.0.head.weight"}, "missing mtp.0.head.weight:"),
        ({MARKOV, "mtp.0.embed.weight", "mtp.2.head.weight"}, None),
        ({MARKOV, "mtp.0.head.weight"}, "missing mtp.2.head.weight and mtp.0.embed.weight:"),
    ],
)
def test_only_a_rotated_checkpoint_needs_copies(tmp_path, evidence, tensors, missing):
    (tmp_path / "optional").mkdir()
    (tmp_path / DESCRIPTION).write_text('{"optional": {}}')
    if evidence:
        (tmp_path / evidence).write_text('{"rotation_map": {"global_rotation": "a file"}}')
    found = rotation_obstacles(tmp_path, tensors)
    assert [missing in each for each in found] == [True] * bool(evidence and missing)


def test_names_come_from_every_shard_or_from_none(tmp_path):
    for name in ("a", "b"):
        header = json.dumps({name: {}}).encode()
        (tmp_path / f"{name}.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    assert tensor_names(tmp_path) == {"a", "b"}
    (tmp_path / "c.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert tensor_names(tmp_path) == set()


def test_published_configs(outside_data):
    for path in (outside_data / "configs").glob("*.config.json"):
        config = json.loads(path.read_bytes())
        assert "FP8 or FP4" in list(obstacles(config))[-1]
        del config["quantization_config"]
        assert bool(list(obstacles(config))) == ("Pro" in path.name)
