import pytest

from dsv4_patch.cache.kv_exchange import (
    foreign_tag,
    is_for_another_prompt,
    prompt_digest,
    salted,
    seal,
    unseal,
)

HANDOFF = {"do_remote_prefill": True, "remote_block_ids": [[1]]}
TAGS = ("", "window-rope", "routed-expert-limit,window-rope")


@pytest.mark.parametrize("theirs", TAGS)
@pytest.mark.parametrize("ours", TAGS)
def test_a_handoff_is_foreign_exactly_when_the_tags_differ(theirs, ours):
    params = dict(seal(HANDOFF, theirs, "digest"))
    assert params["do_remote_prefill"] == (not theirs)
    # The API server unseals it, and so does the engine.
    for _ in range(2):
        unseal(params)
        assert HANDOFF.items() <= params.items()
        assert foreign_tag(params, ours) == (None if theirs == ours else theirs)


@pytest.mark.parametrize(
    "params", [None, {}, {"do_remote_decode": True, "do_remote_prefill": False}]
)
def test_what_loads_nothing_is_left_alone(params):
    assert foreign_tag(params, "window-rope") is None
    assert not is_for_another_prompt(params, "digest")
    assert params is None or seal(params, "window-rope", "digest") == params


@pytest.mark.parametrize("tag", TAGS)
def test_a_handoff_is_only_for_the_prompt_that_it_was_sealed_with(tag):
    prompts = ([], [0], [1, 2], [2, 1], [1, 2, 0])
    for theirs in prompts:
        params = seal(HANDOFF, tag, prompt_digest(theirs))
        unseal(params)
        usable = [
            each for each in prompts if not is_for_another_prompt(params, prompt_digest(each))
        ]
        assert usable == [theirs]
    assert is_for_another_prompt(HANDOFF, prompt_digest([]))


def test_no_two_tags_or_salts_give_one_salt():
    salts = (None, "a", ",window-rope", ";a")
    assert len({salted(salt, tag) for salt in salts for tag in TAGS}) == len(salts) * len(TAGS)
