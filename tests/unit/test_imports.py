"""Imports run one way, as docs/architecture.md describes."""

import ast
import sys
from graphlib import TopologicalSorter

import pytest

from devkit.cache import REPO

# Each layer may import only those before it.
LAYERS = [
    "boot",
    "overlay",
    "checkpoint",
    "chat",
    "apis",
    "cache",
    "models",
    "kernels",
    "launch",
    "tools",
    "patches",
]
FOLDERS = {
    "dsv4_patch": "dsv4_patch",
    "patches": "dsv4_patch.patches",
    "kernels_ascendc": "dsv4_patch.kernels",
}


def shipped_modules():
    for folder, package in FOLDERS.items():
        for path in (REPO / folder).rglob("*.py"):
            if path.resolve() == path:
                parts = path.relative_to(REPO / folder).with_suffix("").parts
                yield ".".join((package, *parts)).removesuffix(".__init__"), path


MODULES = dict(shipped_modules())


def imports_in(path):
    """Includes imports inside functions, and those that are only for type checking."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which these tests cannot follow"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@pytest.fixture(scope="module")
def imports():
    return {(module, name) for module, path in MODULES.items() for name in imports_in(path)}


def package_of(module):
    return module.partition(".")[0]


def layer_of(module):
    return module.split(".")[1]


def test_every_module_is_in_a_layer():
    assert {layer_of(module) for module in MODULES.keys() - {"dsv4_patch"}} == set(LAYERS)


def test_no_layer_imports_a_later_one(imports):
    ours = ((module, name) for module, name in imports if package_of(name) == "dsv4_patch")
    assert not {
        (module, name)
        for module, name in ours
        if LAYERS.index(layer_of(name)) > LAYERS.index(layer_of(module))
    }


def test_there_is_no_import_cycle(imports):
    graph = TopologicalSorter(dict.fromkeys(MODULES, ()))
    for module, name in imports:
        if name in MODULES:
            graph.add(module, name)
    assert set(graph.static_order()) == MODULES.keys()


def test_only_patches_import_upstream(imports):
    importers = {module for module, name in imports if package_of(name) in ("vllm", "vllm_ascend")}
    assert {layer_of(module) for module in importers} == {"patches"}


def test_the_hook_imports_only_the_standard_library(imports):
    imported = {package_of(name) for module, name in imports if module == "dsv4_patch.boot"}
    assert imported <= sys.stdlib_module_names


def test_only_rc3_folders_import_from_rc3_folders(imports):
    """So the support for 0.13.0rc3 can be deleted by deleting those folders."""
    importers = {module for module, name in imports if "rc3" in name.split(".")}
    assert not {module for module in importers if "rc3" not in module.split(".")}
