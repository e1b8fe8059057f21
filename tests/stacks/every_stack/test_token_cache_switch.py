"""The token cache is on only where a prefix cache could tell the same. fastokens changes no id."""

import pytest

from devkit.fastokens import OLDEST, fastokens_folder, serving_with_fastokens
from devkit.server import PREFIX_CACHE, V4_FLAGS
from dsv4_twin.rehearsed import block, invoke
from support.cases import tool, user
from support.launching import PATCHED, SMALL, api

ON, OFF = "token cache is on", "token cache is off"
NO_PREFIXES = "--no-enable-prefix-caching"


def test_it_is_off_on_the_release_that_has_no_prefix_cache(stack, synchronous):
    assert (OFF if stack.is_rc3 else ON) in synchronous.log.read_text()


@pytest.mark.weekly
@pytest.mark.parametrize(("flags", "expected"), [((), ON), ((NO_PREFIXES,), OFF)])
def test_it_follows_the_flag(stack, flags, expected):
    variables = PATCHED | (PREFIX_CACHE if stack.is_rc3 else {})
    with api(stack.image, stack.v4, (*SMALL, *V4_FLAGS, *flags), variables) as server:
        assert server.turn("up").content == "up"
        assert expected in server.log.read_text()


@pytest.mark.weekly
def test_a_server_with_fastokens_writes_the_same_prompts(stack):
    if stack.since(35):
        variables = serving_with_fastokens()
    else:
        # The image of 0.30.0rc2 has this version. Releases before 0.23.0 ignore the variable.
        variables = {"PYTHONPATH": str(fastokens_folder(OLDEST)), "VLLM_USE_FASTOKENS": "1"}
    body = {"messages": [user("<｜User｜>潮  \n</think> 12345")], "tools": [tool("tide")]}
    with api(stack.image, stack.v4, (*SMALL, *V4_FLAGS), PATCHED | variables) as server:
        ids = server.prompt_ids(**body)
        assert "tokenised by fastokens" in server.log.read_text()
        turn = server.turn(block(invoke("tide", port="潮")), stream=True, **body)
        assert turn.arguments == [{"port": "潮"}]
    assert ids == stack.synchronous.prompt_ids(**body)
    assert "tokenised by tokenizers" in stack.synchronous.log.read_text()
