"""Each mix of features in V4-Flash's A2 and A3 recipes, on its release's twin."""

import pytest

from devkit.twin import TOLERANCE, random_prompts
from support.recipes import DECODE, MTP_1, RECIPES, Recipe
from support.twin import CLEARLY_WRONG
from support.twin_traffic import check_traffic, serving

# DP, TP, enable_dsa_cp, FlashComm1, DSpark and graphs, on the last release whose copies are ours.
MOST_TELLING = ("0.26.0rc1", "a3-dspark", True)
# torch.compile takes as long as the rest of a case. on_twin/ has it for 0.13.0rc3.
COMPILED = (("0.23.0", "a2"), ("0.26.0rc1", "a2"), ("0.30.0rc2", "a2"), ("0.35.0rc1", "a2-dspark"))


def cases():
    for recipe in RECIPES:
        for release in recipe.releases:
            # With a cache, such a decode node alone would only repeat the other DP recipes.
            never_caches = recipe.role == DECODE and not recipe.caches_prefixes
            for has_cache in (False,) if never_caches else (True, False):
                marks = [pytest.mark.releases(f"=={release}")]
                if (release, recipe.name, has_cache) != MOST_TELLING:
                    marks.append(pytest.mark.weekly)
                name = f"{recipe.name}-{'on' if has_cache else 'off'}-{release.split('.')[1]}"
                yield pytest.param(recipe, has_cache, marks=marks, id=name)


@pytest.mark.parametrize(("recipe", "has_cache"), list(cases()))
def test_a_recipe_gives_the_oracles_logits(stack, twin, oracle, recipe, has_cache):
    is_compiled = not has_cache and (stack.name, recipe.name) in COMPILED
    with serving(twin, stack.name, recipe, has_cache, is_compiled) as server:
        assert ("Dynamo bytecode transform" in server.server.log.read_text()) == is_compiled
        check_traffic(server, oracle, recipe, has_cache)


@pytest.mark.weekly
@pytest.mark.releases("==0.30.0rc2")
def test_without_its_patch_a_compiled_model_gives_mtp_stale_hidden_states(stack, twin, oracle):
    skipping = ("VLLM_ASCEND_DSV4_SKIP=mtp-buffer",)
    recipe = Recipe("", (), "", MTP_1, variables=skipping, caches_prefixes=False)
    with serving(twin, stack.name, recipe, has_cache=False, is_compiled=True) as server:
        run = server.generate(random_prompts(150), 9)
    assert oracle.logit_error(server.checkpoint, run).worst < TOLERANCE
    assert oracle.draft_error(server.checkpoint, run).worst > CLEARLY_WRONG
