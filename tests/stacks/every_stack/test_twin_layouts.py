"""Prefix hits are right in each parallel layout and model runner that the launch rules allow.

`test_twin_recipes.py` has these layouts too, but only on the releases whose recipes use them.
"""

import pytest

from devkit.server import ServerExited
from devkit.twin import TOLERANCE, random_prompts
from support.recipes import DSA_CP, DSPARK_5, FLASHCOMM_SET, MTP_2, Recipe
from support.twin_traffic import check_traffic, serving

V2 = "VLLM_USE_V2_MODEL_RUNNER=1"
# As in the real models, each of two stages has layers of both ratios.
TWO_STAGES = (0, 4, 128, 4, 128, 4, 0)


def layout(name, releases, parallel, drafter, *, in_ci=None, **settings):
    """Yields the cases of one layout. `in_ci` names the release on which it is not weekly."""
    if "pp" in parallel:
        settings["ratios"] = TWO_STAGES
    recipe = Recipe(name, (), parallel, drafter, **settings)
    if in_ci:
        yield pytest.param(recipe, id=name, marks=pytest.mark.releases(f"=={in_ci}"))
        releases += f",!={in_ci}"
    marks = (pytest.mark.releases(releases), pytest.mark.weekly)
    yield pytest.param(recipe, id=f"{name}-weekly" if in_ci else name, marks=marks)


DSA_CP_SETTINGS = {"keys": (DSA_CP,), "variables": (FLASHCOMM_SET,)}
V2_SETTINGS = {"block_size": 32, "variables": (V2,)}
LAYOUTS = (
    # A graph's size must be a multiple of both the ranks and a request's tokens.
    *layout("dsa-cp", ">=0.20.2rc1,<=0.30.0rc2,!=0.28.*", "tp", ("mtp", 3), **DSA_CP_SETTINGS),
    # That release has it only with data parallelism.
    *layout("dp-dsa-cp", "==0.28.*", "dp tp", ("mtp", 3), **DSA_CP_SETTINGS),
    *layout("pcp", ">=0.30.0rc1", "pcp", DSPARK_5, in_ci="0.35.0rc1", **V2_SETTINGS),
    # On 0.27.1rc1, this case and `dsa-cp` both fail without `paged-copies`.
    *layout("pp-mtp", ">=0.24.0rc1,<0.30.0rc1", "pp", MTP_2, block_size=32),
    # On the other V1 runners, stock can draft in a pipeline only on a prefill node.
    *layout("pp", ">=0.21.0rc1,<0.24.0rc1", "pp", None),
    *layout("pp-v1", "==0.30.*", "pp", None, block_size=32),
    *layout("pp-v2", ">=0.30.0rc1", "pp", DSPARK_5, in_ci="0.30.0rc2", **V2_SETTINGS),
    # V4-Pro's recipes have both.
    *layout("pp-pcp", ">=0.35.0rc1", "pp pcp", DSPARK_5, **V2_SETTINGS),
    *layout("v2-mtp", ">=0.30.0rc1", "tp", MTP_2, **V2_SETTINGS),
)


@pytest.mark.parametrize("recipe", LAYOUTS)
def test_hits_give_the_oracles_logits(stack, twin, oracle, recipe):
    with serving(twin, stack.name, recipe, has_cache=True) as server:
        check_traffic(server, oracle, recipe, has_cache=True)


@pytest.mark.weekly
@pytest.mark.releases(">=0.26.0rc1,!=0.27.*,!=0.28.*,!=0.29.*,!=0.30.*")
def test_context_parallel_hits_where_the_indexer_selects(stack, twin, oracle):
    """Past 2,051 tokens, each rank needs every indexer key, also of the copied block."""
    parallel, settings = ("pcp", V2_SETTINGS) if stack.since(31) else ("tp", DSA_CP_SETTINGS)
    sizes = ("--max-model-len", "2400", "--max-num-batched-tokens", "1024")
    sizes += ("--gpu-memory-utilization", "0.32")
    recipe = Recipe("", (), parallel, None, is_eager=True, more_flags=sizes, **settings)
    (prompt,) = random_prompts(2300)
    with serving(twin, stack.name, recipe, has_cache=True) as server:
        cold, warm = (server.generate([prompt], 1) for _ in range(2))
    assert warm.hit_tokens == 2176
    assert oracle.resumed_difference(warm, cold).worst < TOLERANCE
    # No rank records all its selections, so the oracle may break a few ties in another way.
    assert oracle.resumed_error(server.checkpoint, warm).median < TOLERANCE


@pytest.mark.weekly
@pytest.mark.releases("==0.28.0rc1")
def test_without_its_patch_flashcomm_gives_the_router_too_few_token_ids(stack, twin):
    """The case `dp-dsa-cp` shows that the logits are right with the patch."""
    variables = (FLASHCOMM_SET, "VLLM_ASCEND_DSV4_SKIP=sharded-token-ids")
    recipe = Recipe("", (), "dp tp", None, variables=variables, is_eager=True)
    with (
        pytest.raises(ServerExited, match="a token id a row: 192 for 384"),
        serving(twin, stack.name, recipe, has_cache=False),
    ):
        pass
