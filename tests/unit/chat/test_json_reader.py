import json

import pytest

from dsv4_patch.chat.json_reader import MAX_DEPTH, MAX_VALUES, JsonReader, TooManyValues
from support import randomly

SLIPS = (*'[]{},:"\\ \n0-', "01,", "1 ,", "NaN", "1e999", "\\ud83d", "7, 8,\n9,", "\f", "٣")


def outcome(read, text):
    try:
        return repr(read(text))
    except ValueError:
        return None


@pytest.mark.parametrize("is_long", [False, True])
def test_the_reader_agrees_with_json_loads(rng, monkeypatch, is_long):
    if is_long:
        monkeypatch.setattr("dsv4_patch.chat.json_reader._LONG_TEXT", 0)
    for _ in range(1500):
        ids = [rng.randrange(10 ** rng.randint(1, 8)) for _ in range(rng.randint(0, 5))]
        value = rng.choice((randomly.json_value(rng), [ids, randomly.json_object(rng), *ids]))
        text = json.dumps(value, indent=rng.choice((None, 1, 50)), ensure_ascii=rng.random() < 0.5)
        for _ in range(rng.randint(0, 2)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(("", *SLIPS)) + text[at + rng.randint(0, 1) :]
        assert outcome(JsonReader().read, text) == outcome(json.loads, text), text


def test_a_long_string_is_not_cut_inside_a_pair_or_an_escape():
    said = 'a🌊\\"\n\ud83d🌊é' * 5000 + "tide " * 2_000_000
    assert JsonReader().read(json.dumps([said])) == [said]


def test_nesting_is_limited():
    JsonReader().read("[" * MAX_DEPTH + "]" * MAX_DEPTH)
    with pytest.raises(ValueError, match="nested more than"):
        JsonReader().read("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1))


def test_the_longest_prompt_fits_and_texts_share_one_limit():
    reader, ids = JsonReader(), list(range(1 << 17)) * 8
    assert reader.read(json.dumps(ids)) == ids
    with pytest.raises(TooManyValues):
        reader.read(json.dumps(ids))


def test_long_numbers_count_for_more():
    with pytest.raises(TooManyValues):
        JsonReader().read(json.dumps([10**400] * (MAX_VALUES // 100)))
