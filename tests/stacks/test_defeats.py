"""If upstream changes so that a patch without a fingerprint is useless, the server stops."""

import re

import pytest

from devkit.server import ServerExited
from dsv4_patch.overlay import Guards
from dsv4_patch.overlay.discovery import discover
from dsv4_patch.overlay.process import load_overlay
from dsv4_patch.overlay.settings import ENABLE, SWITCH
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.overlay.start_up import Refusal, problems
from support.defeats import engine, frontend, kv_cache
from support.launching import PATCHED, api
from support.servers import Servers
from support.twin import PAGED, twin_starter

DEFEATS = [*frontend.DEFEATS, *kv_cache.DEFEATS, *engine.DEFEATS]
PATCHES = {patch.name: patch for patch in discover()}


def settings_for(defeat):
    """A patch that is opt-in, or for speed, stops a server only if it was asked for."""
    patch = PATCHES[defeat.patch]
    return {ENABLE: patch.name} if patch.opt_in_group or patch.guards is Guards.SPEED else {}


def test_each_patch_that_fits_by_construction_or_by_probe_has_a_defeat():
    without_fingerprint = {name for name, each in PATCHES.items() if each.probe or not each.pinned}
    assert without_fingerprint == {defeat.patch for defeat in DEFEATS}


@pytest.mark.slow
@pytest.mark.parametrize("defeat", [each for each in DEFEATS if not each.server], ids=str)
def test_a_change_that_the_source_shows(defeat, tmp_path):
    upstream = Upstream(defeat.write(tmp_path))
    overlay = load_overlay({SWITCH: "1", **settings_for(defeat)}, upstream)
    patch = overlay.named(defeat.patch)
    overlay.patches = [
        each for each in overlay.patches if each.name in (patch.name, *patch.builds_on)
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        for each in overlay.patches:
            monkeypatch.setattr(each, "affects", lambda _: True)
        with pytest.raises(Refusal, match=f"this build is unknown.* {patch.name} is") as refusal:
            problems(overlay, None)
    assert defeat.said in str(refusal.value)


@pytest.fixture(scope="module")
def servers_of(tmp_path_factory):
    running = {}

    def servers_of(name):
        if name not in running:
            while running:
                running.popitem()[1].close()
            running[name] = Servers(name, tmp_path_factory.mktemp("stack"))
        return running[name]

    yield servers_of
    for servers in running.values():
        servers.close()


@pytest.mark.weekly
@pytest.mark.parametrize(
    "defeat",
    sorted((each for each in DEFEATS if each.server), key=lambda each: each.stack),
    ids=str,
)
def test_a_change_that_only_a_starting_server_shows(defeat, servers_of, checkpoint, tmp_path):
    defeat.write(tmp_path)
    servers = servers_of(defeat.stack)
    variables = PATCHED | settings_for(defeat) | {"PYTHONPATH": str(tmp_path)}
    if defeat.server == "twin":
        twin = twin_starter(servers.image, checkpoint, "--official-keys-only", "--short-yarn")
        server = twin((*PAGED, *defeat.flags), variables, defeat.written_with)
    else:
        server = api(servers.image, servers.v4, defeat.flags, variables)
    with pytest.raises(ServerExited) as exited, server:
        pass
    log = str(exited.value)
    assert re.search(f"is unknown.*( {defeat.patch} is drifted|Without {defeat.patch}:)", log)
    assert defeat.said in log
