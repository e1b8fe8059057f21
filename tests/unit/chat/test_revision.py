import json

import pytest

from dsv4_patch.chat import Revision, detect_revision

DSPARK = {"dspark_block_size": 5}
PREVIEW_ENCODER = b'REASONING_EFFORT_MAX = "..."\nraise SystemExit("this must never run")'
JULY_ENCODER = b"\xef\xbb\xbfREASONING_EFFORT_PROMPTS = {}\r\n"


@pytest.mark.parametrize(
    ("config", "encoder", "setting", "expected"),
    [
        ({}, None, None, Revision.PREVIEW),
        ({}, JULY_ENCODER, "", Revision.JULY),
        (DSPARK, None, None, Revision.JULY),
        (DSPARK, PREVIEW_ENCODER, None, Revision.PREVIEW),
        ({"dsv4_reasoning_effort_profile": "official"}, PREVIEW_ENCODER, None, Revision.JULY),
        ({"dsv4_reasoning_effort_profile": "official"}, JULY_ENCODER, "preview", Revision.PREVIEW),
        ({"model_type": "deepseek_ref"}, None, "0731", Revision.JULY),
        ({"model_type": "deepseek_v41"}, JULY_ENCODER, None, Revision.V41),
    ],
)
def test_the_strongest_evidence_decides(config, encoder, setting, expected):
    assert detect_revision(config, encoder, setting).revision is expected


def test_a_guess_says_so_and_how_to_override_it():
    evidence = detect_revision(DSPARK, None).evidence
    assert "guess" in evidence
    assert "VLLM_ASCEND_DSV4_REVISION=preview" in evidence


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match="VLLM_ASCEND_DSV4_REVISION is 'june'"):
        detect_revision({}, None, "june")


def test_published_configs(outside_data):
    found = {
        path.name: detect_revision(json.loads(path.read_bytes()), None).revision
        for path in (outside_data / "configs").glob("*.config.json")
    }
    assert found.pop("DeepSeek-V4-Flash-0731.config.json") is Revision.JULY
    assert set(found.values()) == {Revision.PREVIEW}
