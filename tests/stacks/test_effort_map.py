"""`--reasoning-effort-map`, on a release that keeps the map on its renderer."""

import pytest

from devkit.server import V4_FLAGS
from dsv4_patch.chat.protocol import EFFORT_ABSOLUTE
from support.cases import user
from support.launching import PATCHED, SMALL, api
from support.servers import Servers


@pytest.mark.slow
def test_a_mapped_effort_is_written_into_the_prompt_and_counted(tmp_path):
    flags = (*SMALL, *V4_FLAGS, "--reasoning-effort-map", '{"low": "max"}')
    with (
        Servers("0.35.0rc1", tmp_path) as stack,
        api(stack.image, stack.v4, flags, PATCHED) as server,
    ):
        assert EFFORT_ABSOLUTE in server.prompt(reasoning_effort="low")
        assert EFFORT_ABSOLUTE not in server.prompt(reasoning_effort="high")

        def count(effort):
            body = {"messages": [user("Hello")], "output_config": {"effort": effort}}
            reply = server.post("/v1/messages/count_tokens", {"model": server.model, **body})
            return reply.json()["input_tokens"]

        assert count("low") == count("max") > count("high")
