"""The loop detector, against the definition of a loop."""

from random import Random

import pytest

from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.repetition import LoopDetector, LoopLimits, read_loop_limits


def ends_in_a_loop(tokens, limits):
    sizes = range(max(1, limits.min_pattern_size), min(limits.max_pattern_size, len(tokens)) + 1)
    return any(tokens[-n * limits.min_count :] == tokens[-n:] * limits.min_count for n in sizes)


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_exactly_the_loops(seed):
    rng, verdicts = Random(seed), set()
    for _ in range(100):
        largest = rng.randint(1, 7)
        limits = LoopLimits(rng.randint(0, largest), largest, rng.randint(2, 4))
        detector, tokens = LoopDetector(limits), []
        for _ in range(6):
            for token in rng.choices(range(3), k=rng.randint(1, 8)) * rng.randint(1, 4):
                tokens.append(token)
                verdict = detector.ends_in_a_loop(token)
                assert verdict == ends_in_a_loop(tokens, limits), (limits, tokens)
                verdicts.add(verdict)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "option", [None, {}, {"max_pattern_size": 0}, {"max_pattern_size": 0, "min_count": 5}]
)
def test_what_turns_it_off(option):
    assert read_loop_limits(Field(option)) is None


@pytest.mark.parametrize(
    ("option", "field"),
    [
        ([], "option"),
        ({"max_pattern": 4}, "option.max_pattern"),
        ({"min_count": 5}, "option.max_pattern_size"),
        ({"max_pattern_size": 1025, "min_count": 5}, "option.max_pattern_size"),
        ({"max_pattern_size": "4", "min_count": 5}, "option.max_pattern_size"),
        ({"max_pattern_size": 4}, "option.min_count"),
        ({"max_pattern_size": 4, "min_count": 1}, "option.min_count"),
        ({"max_pattern_size": 4, "min_count": 2, "min_pattern_size": 5}, "option.min_pattern_size"),
    ],
)
def test_a_bad_option_names_its_key(option, field):
    with pytest.raises(RequestError) as refused:
        read_loop_limits(Field(option, "option"))
    assert refused.value.field == field
