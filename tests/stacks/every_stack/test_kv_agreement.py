"""Engines whose patches leave different values in the cache never use each other's KV."""

import json
from pathlib import Path

import pytest

from devkit.models import FLASH_CACHES
from devkit.server import FORK
from support.doctor import said
from support.launching import PATCHED, execute
from support.real_mooncake import run_script

pytestmark = pytest.mark.releases(">=0.13.0rc3")

HERE = Path(__file__).parent
FIVE_LAYERS = {"num_hidden_layers": 5, "compress_ratios": [0, 0, 4, 128, 4, 0]}
PROMPT, REPLY = 300, [310, 311, 312, 313]


@pytest.fixture(scope="module")
def engines(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    (folder / "config.json").write_text(json.dumps(FLASH_CACHES | FIVE_LAYERS))
    connector = "MooncakeConnectorV1" if stack.is_rc3 else "MooncakeHybridConnector"
    command = (HERE / "in_stack/kv_exchange.py", folder, connector)
    execute(stack.image, stack.image.python, *command, **PATCHED | FORK, PYTHONHASHSEED="0")
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [("patched", "patched"), ("another front end", "patched"), ("stock", "stock")],
)
def test_engines_that_agree_hand_over_their_kv(engines, prefill, decode):
    request = engines["decode"][decode][prefill]
    assert request["pulled"]
    assert request["computed"] <= 1
    assert request["reply"] == REPLY


@pytest.mark.parametrize(
    "prefill", ["stock", "another rope", "stock, with another first token", "another prompt"]
)
def test_a_patched_decode_node_recomputes_and_releases_the_blocks(engines, prefill):
    request = engines["decode"]["patched"][prefill]
    assert (request["pulled"], request["released"]) == (False, True)
    assert (request["computed"], request["reply"]) == (PROMPT, REPLY)
    assert engines["decode"]["patched"]["leftovers"] == {}


def test_a_first_token_without_logprobs_is_computed_again(stack, engines):
    """Only 0.13.0rc3 takes that token from the prefill node."""
    request = engines["decode"]["patched"]["with logprobs"]
    assert (request["pulled"], request["released"]) == (not stack.is_rc3, True)
    assert request["reply"] == REPLY


@pytest.mark.releases("==0.13.0rc3")
def test_a_first_token_is_computed_again_only_if_a_grammar_must_see_it(engines):
    decode = engines["decode"]["patched"]
    assert (decode["in the answer"]["pulled"], decode["in the reasoning"]["pulled"]) == (
        False,
        True,
    )


@pytest.mark.parametrize("prefill", ["patched", "another rope"])
def test_a_stock_decode_node_recomputes(engines, prefill):
    request = engines["decode"]["stock"][prefill]
    assert (request["pulled"], request["computed"], request["reply"]) == (False, PROMPT, REPLY)
    assert engines["decode"]["stock"]["leftovers"] == {}


def test_only_engines_that_agree_share_the_hashes_that_key_a_pool(engines):
    for name in ("first hash", "salted hash"):
        hashes = {kind: each[name] for kind, each in engines["prefill"].items()}
        assert hashes["patched"] == hashes["another front end"]
        assert len({hashes["patched"], hashes["another rope"], hashes["stock"]}) == 3
    patched = engines["prefill"]["patched"]
    assert patched["first hash"] != patched["salted hash"]


def test_a_connector_that_can_carry_no_tag_is_refused_by_the_server_and_doctor(engines, doctor):
    def errors(connector, variables=""):
        config = json.dumps({"kv_connector": connector, "kv_role": "kv_consumer"})
        return said(doctor(variables, f"--kv-transfer-config '{config}'"), "error")

    cause = "a decode node cannot tell"
    assert cause in engines["layerwise"]
    assert "VLLM_ASCEND_DSV4_SKIP=kv-agreement" in engines["layerwise"]
    assert cause in errors("MooncakeLayerwiseConnector")
    assert cause not in errors("MooncakeLayerwiseConnector", "VLLM_ASCEND_DSV4_SKIP=kv-agreement")
    assert cause not in errors("MooncakeConnectorV1")


@pytest.fixture
def with_mooncake(stack, checkpoint, tmp_path):
    """Runs a scenario of `real_servers.py`, and returns what it found."""

    def run(scenario, connector):
        # Stock 0.13.0rc3 cannot load a config that has only the official keys.
        options = () if stack.is_rc3 else ("--official-keys-only", "--short-yarn")
        model = checkpoint(*options)
        script = HERE / "real_servers.py"
        return run_script(script, stack.image, model, tmp_path, scenario, connector)

    return run


@pytest.mark.weekly
@pytest.mark.parametrize(
    "connector",
    [
        pytest.param("MooncakeConnectorV1", marks=pytest.mark.releases("==0.13.0rc3")),
        pytest.param("MooncakeHybridConnector", marks=pytest.mark.releases("==0.26.0rc1")),
        pytest.param("MooncakeConnectorV2", marks=pytest.mark.releases("==0.35.0rc1")),
    ],
)
def test_real_pairs(stack, with_mooncake, connector):
    found = with_mooncake("pairs", connector)
    for pair, request in found.items():
        assert (request["freed"], request["failed"]) == (True, False), pair
        assert request["loaded"] == (pair in ("patched to patched", "unchecked to stock")), pair
    if not stack.is_rc3:
        error = {pair: request["error"] for pair, request in found.items()}
        assert error["patched to stock"] == error["stock to patched"] == 0
        # bf16 rounds a loaded prompt and a computed one differently.
        assert 2 * error["patched to patched"] < error["unchecked to stock"]


@pytest.mark.weekly
@pytest.mark.releases("==0.35.0rc1")
def test_a_real_pool(with_mooncake):
    assert with_mooncake("pool", "AscendStoreConnector") == {
        "stock reads its own": True,
        "patched reads stock's": False,
        "patched reads its own": True,
        "stock reads patched's": False,
        "unchecked reads stock's": True,
    }
