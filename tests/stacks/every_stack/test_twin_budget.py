"""A thinking budget on the real model, in graphs and on several ranks, against the oracle."""

import pytest

from devkit.twin import TOLERANCE, random_prompts
from dsv4_twin.sampling.tokenizer import write_tokenizer
from support.recipes import DSPARK_5, MTP_2, Recipe
from support.table_model import END_THINK, THINK
from support.twin_traffic import serving

pytestmark = pytest.mark.weekly

TWO_STAGES = {"ratios": (0, 4, 128, 4, 128, 4, 0), "block_size": 32}
LAYOUTS = {
    "mtp": (">=0.13.0rc3,<0.26.0rc1", Recipe("", (), "", MTP_2)),
    "dp-dspark": (">=0.26.0rc1", Recipe("", (), "dp", DSPARK_5, 32)),
    "pp-mtp": ("==0.26.0rc1", Recipe("", (), "pp", MTP_2, **TWO_STAGES)),
    "pp-v2": (">=0.35.0rc1", Recipe("", (), "pp", DSPARK_5, **TWO_STAGES)),
}
# The second is cut into chunks.
PROMPTS = [[*each, THINK] for each in random_prompts(20, 250)]
NEW_TOKENS = 16


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(recipe, id=name, marks=pytest.mark.releases(releases))
        for name, (releases, recipe) in LAYOUTS.items()
    ],
)
def test_the_answer_follows_the_forced_tag(stack, twin, oracle, tmp_path, recipe):
    write_tokenizer(tmp_path, 512)
    recipe = recipe._replace(
        more_flags=("--tokenizer", str(tmp_path)), variables=("VLLM_ASCEND_DSV4_REVISION=preview",)
    )

    def replies(run):
        return [tokens[-NEW_TOKENS:] for tokens in run.tokens]

    with serving(twin, stack.name, recipe, has_cache=False) as server:
        free = replies(server.generate(PROMPTS, NEW_TOKENS))
        assert not any(END_THINK in each[:10] for each in free)
        for budget in (0, 1, 9):
            run = server.generate(PROMPTS, NEW_TOKENS, thinking_token_budget=budget)
            expected = [[*each[:budget], END_THINK] for each in free]
            assert [each[: budget + 1] for each in replies(run)] == expected
            assert oracle.resumed_error(server.checkpoint, run).worst < TOLERANCE
            assert run.drafted
