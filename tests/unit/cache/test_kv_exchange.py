import pytest

from dsv4_patch.cache.kv_exchange import foreign_tag, obstacles, salted, seal, unseal

HANDOFF = {"do_remote_prefill": True, "remote_block_ids": [[1]]}
TAGS = ("", "window-rope", "routed-expert-limit,window-rope")


@pytest.mark.parametrize("theirs", TAGS)
@pytest.mark.parametrize("ours", TAGS)
def test_a_handoff_is_foreign_exactly_when_the_tags_differ(theirs, ours):
    params = dict(seal(HANDOFF, theirs))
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
    assert params is None or seal(params, "window-rope") == params


def test_no_two_tags_or_salts_give_one_salt():
    salts = (None, "a", ",window-rope", ";a")
    assert len({salted(salt, tag) for salt in salts for tag in TAGS}) == len(salts) * len(TAGS)


def connector(name, **extra):
    return {"kv_connector": name, "kv_connector_extra_config": extra}


@pytest.mark.parametrize(
    ("config", "is_refused"),
    [
        (connector("MooncakeConnectorV2"), False),
        (connector("MooncakeConnectorV2", use_layerwise=True), True),
        (connector("AscendStoreConnector", use_layerwise=True), False),
        (connector("MultiConnector", connectors=[connector("MooncakeHybridConnector")]), False),
        (connector("MultiConnector", connectors=[7, connector("MooncakePushConnector")]), True),
        (connector("MooncakeConnector"), True),
        (connector("MooncakeConnector") | {"kv_connector_module_path": "vllm_ascend.x"}, False),
        ({"kv_connector": None, "kv_connector_extra_config": "x"}, False),
    ],
)
def test_connectors_that_can_carry_no_tag(config, is_refused):
    assert bool(list(obstacles(config))) == is_refused


def test_ucm_is_refused_until_it_hashes_the_salt(tmp_path, monkeypatch):
    (folder := tmp_path / "ucm/integration/vllm").mkdir(parents=True)
    (tmp_path / "ucm/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert [cure for _, cure in obstacles(connector("UCMConnector"))] == [
        "install UCM 0.8.0 or later"
    ]
    (folder / "request_hasher.py").touch()
    assert not list(obstacles(connector("UCMConnector")))
