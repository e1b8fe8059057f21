"""The front end's probes pass on a healthy server, whatever its flags, and leave no trace."""

import json
import re

import httpx
import pytest

from devkit.server import FORK, OVERLAY_ON, V4_FLAGS, serve
from support.cases import user
from support.launching import SMALL, api
from support.servers import PROBE_ON_REQUEST, Servers

pytestmark = pytest.mark.weekly

THINKS_ALWAYS = "{{ messages[-1].content }}<think>"
DEFAULTS = {"reasoning_effort": "none", "continue_final_message": True}
SETUPS = {
    "no parsers": (),
    "only a reasoning parser": V4_FLAGS[5:],
    "only a tool parser": V4_FLAGS[2:5],
    "other parsers": (*V4_FLAGS, "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"),
    "a template": (*V4_FLAGS[2:5], "--tokenizer-mode", "hf", "--chat-template", THINKS_ALWAYS),
    "no template": (*V4_FLAGS, "--tokenizer-mode", "hf"),
    "no tokenizer": ("--skip-tokenizer-init",),
    "two API servers": (*V4_FLAGS, "--api-server-count", "2"),
    "small limits and odd defaults": (
        *(*V4_FLAGS, "--max-model-len", "8", "--served-model-name", "one", "two"),
        *("--override-generation-config", '{"max_new_tokens": 1}', "--root-path", "/v4"),
        *("--default-chat-template-kwargs", json.dumps(DEFAULTS)),
        *("--enable-force-include-usage", "--enable-prompt-tokens-details"),
    ),
}


@pytest.fixture(scope="module", params=["0.26.0rc1", "vllm-0.36.0"])
def servers(request, tmp_path_factory):
    with Servers(request.param, tmp_path_factory.mktemp("probed")) as servers:
        yield servers


@pytest.mark.parametrize("flags", SETUPS.values(), ids=SETUPS)
def test_a_healthy_server_starts(servers, flags):
    with api(servers.image, servers.v4, (*SMALL, *flags, *PROBE_ON_REQUEST), OVERLAY_ON) as server:
        report = server.get("/probe?patch=chat-completions").json()
        assert report["at_start"] == "its probe has passed"


def test_a_server_that_only_renders_starts(servers):
    flags, command = (*SMALL, *V4_FLAGS, *PROBE_ON_REQUEST), ("launch", "render")
    with serve(servers.image, servers.v4, flags, (), command, **FORK, **OVERLAY_ON) as server:
        url = f"{server.url}/probe?patch=chat-completions&also_without"
        report = httpx.get(url, trust_env=False).json()
    # Such a server never imports the engine client, for which the patch goes on waiting.
    assert report["at_start"].partition(";")[0] == "its probe has passed"
    assert report["without"]


def test_the_probes_need_no_key_and_leave_no_trace(servers):
    watched = ("--enable-log-requests", "--enable-log-outputs", "--enable-server-load-tracking")
    flags = (*SMALL, *V4_FLAGS, *watched, "--api-key", "secret", *PROBE_ON_REQUEST)
    variables = OVERLAY_ON | {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    counted = re.compile(
        r'handler="/v1/|^(vllm:request_success|dsv4_patch_\w+)_total.* [1-9]', re.MULTILINE
    )
    with api(servers.image, servers.v4, flags, variables) as server:

        def traces():
            return {
                "metrics": bool(counted.search(server.get("/metrics").text)),
                "log": bool(re.search("(chatcmpl-|resp_)[0-9a-f]", server.log.read_text())),
                **server.get("/probe?patch=responses-api").json()["holds"],
            }

        # vllm's own warm-up leaves a prompt in the token cache.
        server.get("/probe?patch=responses-api&then_forget")
        assert traces() == dict.fromkeys(("metrics", "log", "tokens", "responses"), False)
        assert server.get("/load").json() == {"server_load": 0}
        httpx.post(
            f"{server.url}/v1/responses",
            json={"input": [user("17 + 25")]},
            headers={"Authorization": "Bearer secret"},
            trust_env=False,
            timeout=60,
        ).raise_for_status()
        assert all(traces().values())
