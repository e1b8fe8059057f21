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


@pytest.fixture(params=[(), ("_SHORT_TEXT", "_FEW_DELIMITERS"), ("_LONG_TEXT",)])
def each_way(request, monkeypatch):
    """Reads at once, by values, and with strings in parts."""
    for name in request.param:
        monkeypatch.setattr(f"dsv4_patch.chat.json_reader.{name}", -1)


def test_the_reader_agrees_with_json_loads(rng, each_way):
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


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 5000])
def test_nesting_is_limited(each_way, depth):
    JsonReader().read("[" * MAX_DEPTH + "0" + "]" * MAX_DEPTH)
    with pytest.raises(ValueError, match="nested more than"):
        JsonReader().read("[" * depth + "]" * depth)


def test_short_texts_count_their_values_exactly(each_way, monkeypatch):
    monkeypatch.setattr("dsv4_patch.chat.json_reader.MAX_VALUES", 14)
    reader = JsonReader()
    for _ in range(2):
        reader.read('{"a": ["x,[{", null, {}], "b": 1234567}')
    with pytest.raises(TooManyValues):
        reader.read("0")


def test_the_longest_prompt_fits_and_texts_share_one_limit():
    reader, ids = JsonReader(), list(range(1 << 17)) * 8
    assert reader.read(json.dumps(ids)) == ids
    with pytest.raises(TooManyValues):
        reader.read(json.dumps(ids))


def test_long_numbers_count_for_more():
    with pytest.raises(TooManyValues):
        JsonReader().read(json.dumps([10**400] * (MAX_VALUES // 100)))
