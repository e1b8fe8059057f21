import json

import pytest

from dsv4_patch.chat import Revision, detect_revision
from dsv4_patch.checkpoint.revision import UnknownRevision
from support import doctor

DSPARK = {"dspark_block_size": 5}
PREVIEW_ENCODER = b'REASONING_EFFORT_MAX = "..."\nraise SystemExit("this must never run")'
JULY_ENCODER = b"\xef\xbb\xbfREASONING_EFFORT_PROMPTS = {}\r\n"


@pytest.mark.parametrize(
    ("config", "encoder", "setting", "expected"),
    [
        ({}, None, None, Revision.PREVIEW),
        ({}, JULY_ENCODER, "", Revision.JULY),
        (DSPARK, PREVIEW_ENCODER, None, Revision.PREVIEW),
        ({"dsv4_reasoning_effort_profile": "official"}, PREVIEW_ENCODER, None, Revision.JULY),
        ({"dsv4_reasoning_effort_profile": "official"}, JULY_ENCODER, "preview", Revision.PREVIEW),
        ({"model_type": "deepseek_ref"}, None, "0731", Revision.JULY),
        ({"model_type": "deepseek_v41"}, JULY_ENCODER, None, Revision.V41),
    ],
)
def test_the_strongest_evidence_decides(config, encoder, setting, expected):
    assert detect_revision(config, encoder, setting).revision is expected


def checkpoint(tmp_path, name, files):
    folder = tmp_path / name
    folder.mkdir(parents=True)
    for file, text in files.items():
        (folder / file).write_text(text)
    return [str(folder)]


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("DeepSeek-V4-Flash-0731-w8a8", {}, Revision.JULY),
        ("deepseek_v4_pro_0813/w4a8", {}, Revision.JULY),
        ("DeepSeek-V4-Flash-0731-DSpark", {}, Revision.JULY),
        ("DeepSeek-V4-Flash-DSpark-w4a8", {}, Revision.PREVIEW),
        ("models--deepseek-ai--DeepSeek-V4-Pro-DSpark/snapshots/ab0731", {}, Revision.PREVIEW),
        ("model", {"README.md": "# DeepSeek-V4-Flash-0731\nBeats V4-Flash-DSpark."}, Revision.JULY),
        ("model", {"README.md": "base_model:\n- x/DeepSeek-V4-Pro-DSpark"}, Revision.PREVIEW),
        ("V4-Flash-0731", {"encoding_dsv4.py": "REASONING_EFFORT_MAX = 1"}, Revision.PREVIEW),
    ],
)
def test_the_folder_and_its_name_tell(tmp_path, name, files, expected):
    assert detect_revision(DSPARK, folders=checkpoint(tmp_path, name, files)).revision is expected


def test_a_link_is_followed_to_a_name_that_tells(tmp_path):
    (tmp_path / "model").symlink_to(*checkpoint(tmp_path, "DeepSeek-V4-Flash-0731", {}))
    assert detect_revision({}, folders=[str(tmp_path / "model")]).revision is Revision.JULY


@pytest.mark.parametrize(
    ("config", "name", "files"),
    [
        (DSPARK, "model", {}),
        (DSPARK, "20260731/dsv4-dspark", {}),
        (DSPARK, "model", {"README.md": "# Mine\nBetter than DeepSeek-V4-Flash-0731."}),
        (DSPARK, "DeepSeek-V4-Flash-DSpark", {"README.md": "# DeepSeek-V4-Flash-0731"}),
        ({"num_hidden_layers": 2, "compress_ratios": [4, 128, 0, 0, 0]}, "model", {}),
    ],
)
def test_what_is_still_open_is_not_guessed(tmp_path, config, name, files):
    folders = checkpoint(tmp_path, name, files)
    with pytest.raises(UnknownRevision, match="set VLLM_ASCEND_DSV4_REVISION=0731"):
        detect_revision(config, folders=folders)
    assert detect_revision(config, setting="preview", folders=folders).revision is Revision.PREVIEW


def test_tensors_leave_it_open_where_a_converter_dropped_the_keys(tmp_path):
    with pytest.raises(UnknownRevision):
        detect_revision({}, folders=[str(doctor.write_headers(tmp_path, drafter=doctor.DSPARK))])


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match="VLLM_ASCEND_DSV4_REVISION is 'june'"):
        detect_revision({}, None, "june")


def test_published_configs(outside_data):
    found = {
        path.name: detect_revision(json.loads(path.read_bytes()), folders=[path.name]).revision
        for path in (outside_data / "configs").glob("*.config.json")
    }
    assert found.pop("DeepSeek-V4-Flash-0731.config.json") is Revision.JULY
    assert set(found.values()) == {Revision.PREVIEW}
