"""The rules about a checkpoint's layers, number format and drafter."""

import json

import pytest

from dsv4_patch.checkpoint import V4_ARCHITECTURE
from dsv4_patch.checkpoint.reader import DESCRIPTION_FILE, ROTATION_FILE
from dsv4_patch.launch.rc3 import checkpoint as rc3
from dsv4_patch.launch.rules.drafter import drafter_method, rotated_drafter
from support.doctor import write_shard

FLASH = {"num_hidden_layers": 43, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}
MTP = {"mtp.0.e_proj.weight", "mtp.0.head.weight", "mtp.0.emb.tok_emb.weight"}
MARKOV = "mtp.2.markov_head.markov_w1.weight"
DSPARK = {"dspark_block_size": 5}
RC3_RULES = (rc3.rc3_layers, rc3.rc3_kernel_sizes, rc3.rc3_number_format)


@pytest.fixture
def said(facts, tmp_path):
    """Writes a checkpoint, and returns what some rules say about it."""

    def said(rules, config, tensors=(), method="mtp", has_dspark=False):
        (tmp_path / "config.json").write_text(
            json.dumps({"architectures": [V4_ARCHITECTURE]} | config)
        )
        if tensors:
            write_shard(tmp_path / "model.safetensors", dict.fromkeys(tensors, "BF16"))
        modules = {"vllm_ascend/models/deepseek_v4_dspark.py": ""} if has_dspark else {}
        launch = facts(f"--speculative-config.method {method}", tmp_path, modules)
        return [str(found) for each in rules for found in each.check(launch)]

    return said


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
def test_what_rc3_can_run(said, change):
    assert said(RC3_RULES, FLASH | change) == []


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
def test_what_rc3_cannot_run(said, change, cause):
    (found,) = said(RC3_RULES, FLASH | change)
    assert cause in found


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
def test_tensor_names_tell_the_drafter_before_the_config_does(said, config, tensors, cause):
    found = said((rc3.rc3_drafter_method, rc3.rc3_mtp_copies), config, tensors)
    assert [cause in each for each in found] == ([True] if cause else [])


@pytest.mark.parametrize(
    ("method", "tensors", "has_dspark", "fix"),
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
def test_the_fix_names_the_release_or_the_method(said, method, tensors, has_dspark, fix):
    found = said([drafter_method], {}, tensors, method, has_dspark)
    assert [each.endswith(fix) for each in found] == ([True] if fix else [])


@pytest.mark.parametrize("evidence", [DESCRIPTION_FILE, ROTATION_FILE, None])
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
def test_only_a_rotated_checkpoint_needs_copies(said, tmp_path, evidence, tensors, missing):
    (tmp_path / "optional").mkdir()
    (tmp_path / DESCRIPTION_FILE).write_text('{"optional": {}}')
    if evidence:
        rotation = {"rotation_map": {"global_rotation": "a file"}}
        (tmp_path / evidence).write_text(json.dumps({"optional": {"quarot": rotation}}))
    found = said([rotated_drafter], {}, tensors, "dspark" if MARKOV in tensors else "mtp", True)
    assert [missing in each for each in found] == ([True] if evidence and missing else [])


def test_published_configs(said, outside_data):
    for path in (outside_data / "configs").glob("*.config.json"):
        config = json.loads(path.read_bytes())
        assert "FP8 or FP4" in said(RC3_RULES, config)[-1]
        del config["quantization_config"]
        assert bool(said(RC3_RULES, config)) == ("Pro" in path.name)
