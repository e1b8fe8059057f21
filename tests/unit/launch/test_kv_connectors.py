import pytest

from dsv4_patch.launch.rules.kv_connectors import connector_errors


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
    assert bool(list(connector_errors(config))) == is_refused


def test_ucm_is_refused_until_it_hashes_the_salt(tmp_path, monkeypatch):
    (folder := tmp_path / "ucm/integration/vllm").mkdir(parents=True)
    (tmp_path / "ucm/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert [each.fix for each in connector_errors(connector("UCMConnector"))] == [
        "install UCM 0.8.0 or later"
    ]
    (folder / "request_hasher.py").touch()
    assert not list(connector_errors(connector("UCMConnector")))
