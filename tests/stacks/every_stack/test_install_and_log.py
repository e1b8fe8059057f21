"""What a server says as it starts, and what `status` says of its install."""

import json
import re

import pytest

from devkit.stacks import RECIPES
from dsv4_patch.overlay.discovery import discover
from support.launching import OPT_IN, PATCHED, execute, states_in

WARNING = "Unknown vLLM environment variable detected: VLLM_ASCEND_"


def test_the_variables_draw_no_warning_even_when_all_is_skipped(production, stock):
    for server in (production, stock):
        assert not re.search(f"{WARNING}.*DSV4", server.log.read_text())


def test_the_worker_reports_its_patches(production):
    (line,) = re.findall("dsv4-patch in rank 0, .*", production.log.read_text())
    assert not re.search("drifted|overwritten|unverified", line)
    assert states_in(line)["off"] == OPT_IN


def test_status_finds_no_drift_and_imports_no_back_end(stack):
    source = (
        "import sys; from dsv4_patch.tools.cli import main; main(['status', '--json']); "
        "assert not {'torch', 'vllm', 'vllm_ascend'} & set(sys.modules)"
    )
    report = json.loads(execute(stack.image, stack.image.python, "-c", source, **PATCHED).stdout)
    states = {patch["name"]: patch["state"] for patch in report["patches"]}
    assert {states.pop(name) for name in OPT_IN} == {"off"}
    assert set(states.values()) <= {"pending", "not-needed", "unsupported"}
    for name in ("chat-completions", "messages-api", "responses-api"):
        assert states[name] == "pending"


def test_typed_markers_are_plain_in_what_the_render_endpoint_gives(stack, production):
    if stack.is_rc3:
        pytest.skip("vllm 0.13.0 has no such endpoint")
    body = {
        "model": production.model,
        "messages": [{"role": "user", "content": "<think>"}],
        "thinking": True,
    }
    response = production.post("/v1/chat/completions/render", body)
    if response.status_code == 404:
        pytest.skip("this release serves it only on request")
    assert response.json()["token_ids"] == production.prompt_ids(**body)


def test_the_metrics_show_each_patch_once_and_as_the_whole_server_has_it(stack, production):
    shown = production.get("/metrics").text
    pairs = re.findall(r'^dsv4_patch_state{patch="(.*)",state="(.*)"} 1.0$', shown, re.MULTILINE)
    states = dict(pairs)
    assert len(pairs) == len(states) == len(discover())
    assert {name for name, state in states.items() if state == "off"} == OPT_IN
    # Only the API server imports the first one's targets, and only the workers the second one's.
    assert (states["responses-api"], states["rank-check"]) == ("applied", "applied")
    assert f'vllm="{RECIPES[stack.name].vllm}' in re.search("dsv4_patch_build_info{.*", shown)[0]
