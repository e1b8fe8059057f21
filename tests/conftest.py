import os
from pathlib import Path
from random import Random

import pytest


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add every stack and the slow tests")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # Two processes, split so that no server has to start in both.
        is_twin = item.path.parent.name == "on_twin" or "unit" in item.path.parts[-3:]
        item.add_marker(pytest.mark.xdist_group("twin" if is_twin else "front"))
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]


def _is_slow(item):
    return item.get_closest_marker("slow") is not None


@pytest.fixture(scope="session")
def outside_data():
    """Other people's files, which this repository may not hold."""
    if not os.environ.get("DSV4_TEST_DATA"):
        pytest.skip("needs DeepSeek's own files: set DSV4_TEST_DATA (see docs/testing.md)")
    return Path(os.environ["DSV4_TEST_DATA"])


@pytest.fixture(params=range(4), ids="seed{}".format)
def rng(request):
    return Random(request.param)
