"""Chats across the real Mooncake, with the recipes' flags, against the oracle."""

from pathlib import Path

import pytest

from devkit.stacks import RC3
from devkit.twin import TOLERANCE
from support.real_mooncake import run_script
from support.recipes import POOLED, recipes_of

pytestmark = pytest.mark.weekly

SCRIPT = Path(__file__).with_name("real_chats.py")
HYBRID = "MooncakeHybridConnector"
PAIRS = [
    (RC3, "MooncakeConnectorV1", "a3-prefill", "a3-decode", "on"),
    ("0.23.0", HYBRID, "a3-prefill", "a2-decode", "on"),
    ("0.26.0rc1", HYBRID, "a3-dspark-prefill", "a3-dspark-decode", "on"),
    ("0.26.0rc1", HYBRID, "a2-prefill", "a2-decode", "off"),
    ("0.30.0rc2", HYBRID, "a3-prefill", "a3-decode", "on"),
    ("0.35.0rc1", "MooncakeConnectorV2", "a3-dspark-prefill", "dspark-decode", "on"),
]


@pytest.fixture
def chat(stack, checkpoint, oracle, tmp_path):
    """Runs a scenario, checks each turn's logits, and returns the turns."""

    def run(recipe, *arguments):
        model = checkpoint("--official-keys-only", "--short-yarn", *recipe.written_with)
        turns = run_script(SCRIPT, stack.image, model, tmp_path, *arguments)
        for turn in turns:
            error = oracle.ask("resumed_error", model, Path(turn["run"]))
            assert error.worst < TOLERANCE, turn
            assert error.rows >= 8
        return turns

    return run


@pytest.mark.parametrize(
    ("connector", "prefill", "decode", "cache"),
    [pytest.param(*rest, marks=pytest.mark.releases(f"=={release}")) for release, *rest in PAIRS],
)
def test_a_prefill_and_a_decode_node(stack, chat, connector, prefill, decode, cache):
    recipe = recipes_of(stack.name)[decode]
    turns = chat(recipe, "pair", connector, prefill, decode, cache)
    assert all(turn["loaded"] for turn in turns)
    is_long = recipe.block_size == 32
    hits = [0, 4224, 4352] if is_long else [0, 256, 256]
    assert [turn["prefill hit"] for turn in turns] == (hits if cache == "on" else [0, 0, 0])
    assert turns[1]["hit"] == (4096 if is_long and cache == "on" else 0)


@pytest.mark.releases(">=0.26.0rc1")
def test_an_evicted_chat_comes_back_from_the_pool_and_our_hit_goes_on(chat):
    turns = chat(POOLED, "pool")
    assert [(turn["hit"], turn["loaded"]) for turn in turns] == [(0, 4096), (4352, 0)]
