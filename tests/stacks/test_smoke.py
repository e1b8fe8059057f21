"""`dsv4-patch smoke` against real servers."""

import json
import subprocess
import sys

import pytest

from devkit.cache import REPO
from devkit.server import V4_FLAGS, free_port
from support.launching import PATCHED, SMALL, api, execute


def smoke(image, *arguments, status):
    return execute(image, image.command, "smoke", *arguments, status=status)


def failed_checks(done):
    return {check["name"] for check in json.loads(done.stdout)["checks"] if not check["passed"]}


@pytest.mark.parametrize("suffix", ["", "/v1/"])
def test_the_production_line_passes(image, production, suffix):
    table = smoke(image, production.url + suffix, status=0).stdout
    assert table.count(" pass ") == 9


def test_stock_fails_with_the_servers_own_words(image, stock):
    done = smoke(image, stock.url, "--json", status=1)
    assert {"high effort", "max effort", "forced choice", "two calls"} <= failed_checks(done)
    assert 'HTTP 400: \\"async scheduling' in done.stdout


def test_a_dead_server_is_named(image):
    url = f"http://127.0.0.1:{free_port()}"
    assert f"no answer from {url}" in smoke(image, url, status=2).stderr


def test_a_server_of_another_model_is_named(image, other_model):
    assert "is not DeepSeek-V4" in smoke(image, other_model.url, status=2).stderr


def test_a_model_that_is_not_served_is_named(image, production):
    assert "does not serve tide" in smoke(image, production.url, "--model=tide", status=2).stderr


@pytest.mark.slow
def test_it_takes_a_key_and_a_model_and_sees_the_leak_of_a_missing_parser(image, v4):
    flags = (*SMALL, *V4_FLAGS[:5], "--api-key", "sesame", "--served-model-name", "first", "second")
    with api(image, v4, flags, PATCHED) as server:
        assert "wants a valid --api-key" in smoke(image, server.url, status=2).stderr
        done = smoke(image, server.url, "--api-key=sesame", "--model=second", "--json", status=1)
    assert json.loads(done.stdout)["model"] == "second"
    assert failed_checks(done) == {"high effort", "max effort", "no leaked markup"}


@pytest.mark.slow
def test_the_demo_shows_stock_refusing_and_the_overlay_passing():
    done = subprocess.run([sys.executable, REPO / "scripts/demo"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for said in ("SCRIPTED", "stock refuses: invalid", "9 of 9 checks passed", "Logit error"):
        assert said in done.stdout


def test_load_needs_the_prefix_cache_check(image, production):
    assert "--load needs --prefix-cache" in smoke(image, production.url, "--load", status=2).stderr
