import os
from pathlib import Path
from random import Random

import pytest
from packaging.specifiers import SpecifierSet

from devkit.stacks import RC3, RECIPES
from support.lock_records import VERIFIES, Recorder, use_another_lock_if_asked

# With these, malloc reuses the memory of large temporary tensors, which saves page faults.
_MALLOC = {"mmap_threshold": 32 << 20, "trim_threshold": 64 << 20}
# The fixtures outside every_stack/ whose servers outlive a module.
_GROUPS = {"stack": RC3, "other_model": RC3, "patched": "on_twin"}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add every stack and the slow tests")
    parser.addoption("--weekly", action="store_true", help="run the exhaustive matrices alone")
    parser.addoption("--release", choices=RECIPES, help="run every_stack/ on this one alone")
    parser.addoption(
        "--record",
        action="store_true",
        help="write the tests that verify a patch into the lock; without --all, run only those",
    )
    parser.addoption("--record-as", metavar="NAME", help="the stack holds this tree of the lock's")
    parser.addoption("--leave-out", metavar="NAME", help="give the servers a lock without it")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        use_another_lock_if_asked(config)
        if config.getoption("--record"):
            config.pluginmanager.register(Recorder(config.getoption("--record-as")))
    tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
    os.environ.setdefault("GLIBC_TUNABLES", tunables)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_is_for_its_stack, items)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
        for mark in item.iter_markers("verifies"):
            item.user_properties += [(VERIFIES, (name, _stack(item) or RC3)) for name in mark.args]
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(config, item)])
    items[:] = [item for item in items if _is_wanted(config, item)]


def _group(item):
    """Tests that share a server run in one process. xdist hands out the largest groups first."""
    sharing = (group for fixture, group in _GROUPS.items() if fixture in item.fixturenames)
    return _stack(item) or next(sharing, item.path.stem)


def _stack(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("stack")


def _is_for_its_stack(item):
    release = _stack(item) and RECIPES[_stack(item)].vllm_ascend
    wanted = (
        SpecifierSet(mark.args[0], prereleases=True) for mark in item.iter_markers("releases")
    )
    return all(release and release in each for each in wanted)


def _is_wanted(config, item):
    if config.getoption("--record") and not config.getoption("--all"):
        is_on_the_release = _stack(item) or not config.getoption("--release")
        return bool(item.get_closest_marker("verifies") and is_on_the_release)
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
