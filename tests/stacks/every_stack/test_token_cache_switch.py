"""The token cache is on only where a prefix cache could tell the same."""

import pytest

from devkit.server import PREFIX_CACHE, V4_FLAGS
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
