import os
from pathlib import Path
from random import Random

import pytest
from packaging.specifiers import SpecifierSet

from devkit.stacks import ON_REQUEST, RECIPES

# Two processes, split so that they take as long and seldom start the same server.
_SECOND_PROCESS = {
    *("test_drafts", "test_logits", "test_production_line", "test_refusals"),
    *("test_parallel", "test_prefix_cache", "test_sources", "test_start_up_trial"),
    *("test_install", "test_ops", "test_doctor_install"),
    *("test_compat", "test_newer_setups", "test_several_nodes"),
    *("test_other_setups", "test_damaged_install"),
    *("0.23.0", "0.30.0rc2", "vllm-0.36.0"),
}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add every stack and the slow tests")
    parser.addoption("--weekly", action="store_true", help="run the exhaustive matrices alone")
    parser.addoption("--release", choices=ON_REQUEST, help="run every_stack/ on this one instead")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_is_for_its_stack, items)
    for item in items:
        is_second = {_stack(item) or item.path.stem} & _SECOND_PROCESS
        item.add_marker(pytest.mark.xdist_group("b" if is_second else "a"))
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(config, item)])
    items[:] = [item for item in items if _is_wanted(config, item)]


def _stack(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("stack")


def _is_for_its_stack(item):
    release = _stack(item) and RECIPES[_stack(item)].vllm_ascend
    wanted = (
        SpecifierSet(mark.args[0], prereleases=True) for mark in item.iter_markers("releases")
    )
    return all(release and release in each for each in wanted)


def _is_wanted(config, item):
    is_weekly = item.get_closest_marker("weekly") is not None
    if is_weekly or config.getoption("--weekly"):
        return is_weekly and config.getoption("--weekly")
    return config.getoption("--all") or not item.get_closest_marker("slow")


@pytest.fixture(scope="session")
def outside_data():
    """Other people's files, which this repository may not hold."""
    if not os.environ.get("DSV4_TEST_DATA"):
        pytest.skip("needs DeepSeek's own files: set DSV4_TEST_DATA (see docs/testing.md)")
    return Path(os.environ["DSV4_TEST_DATA"])


@pytest.fixture(params=range(4), ids="seed{}".format)
def rng(request):
    return Random(request.param)
