"""The reasoning that travels in `encrypted_content`, and in the signature of omitted thinking."""

import pytest

from dsv4_patch.apis.encoded_reasoning import decode_reasoning, encode_reasoning
from support import randomly

TEXT = "Tea? 茶 🍵\n"
# Clients have stored values like this one. It must stay readable.
VERSION_1 = "dsv4-v1.VGVhPyDojLYg8J-NtQpHFp40"


def test_the_stored_format():
    assert decode_reasoning(VERSION_1) == TEXT
    assert encode_reasoning(TEXT) == VERSION_1


def test_any_text_comes_back_and_is_shorter_than_its_value(rng):
    for _ in range(300):
        text = randomly.text(rng, (*randomly.WORDS, *randomly.MARKUP, "\0")) * rng.randint(1, 50)
        value = encode_reasoning(text)
        assert decode_reasoning(value) == text
        assert len(text.encode()) < len(value)


def test_a_damaged_value_never_gives_another_text():
    for at in range(len(VERSION_1)):
        for put in ("", "A", "z", "=", "é"):
            assert decode_reasoning(VERSION_1[:at] + put + VERSION_1[at + 1 :]) in ("", TEXT)
        assert decode_reasoning(VERSION_1[:at]) in ("", TEXT)


@pytest.mark.parametrize("value", ["", "gAAAAABo" + "x" * 99, VERSION_1.replace("v1", "v2")])
def test_a_foreign_value_gives_nothing(value):
    assert decode_reasoning(value) == ""
