"""The references must share no code with what they judge, or a mistake there would cancel out."""

import ast

from devkit.cache import REPO

TWIN = REPO / "tests/twin"
UNDER_TEST = (
    "dsv4_twin.ops",
    "dsv4_twin.bindings",
    "dsv4_twin.kernels",
    "dsv4_patch",
    "torch_npu",
    "vllm",
)


def imports_of(module):
    for node in ast.walk(ast.parse(file_of(module).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(module):
    stem = TWIN.joinpath(*module.split("."))
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")


def everything_imported_by(module):
    found, waiting = set(), [module]
    while waiting:
        new = set(imports_of(waiting.pop())) - found
        found |= new
        waiting += (name for name in new if file_of(name).is_file())
    return found


def test_the_oracle_imports_none_of_the_code_under_test():
    imported = everything_imported_by("dsv4_twin.oracle")
    assert {"dsv4_twin.reference", "dsv4_twin.dspark", "dsv4_twin.longcat.reference"} <= imported
    assert {name for name in imported if name.startswith(UNDER_TEST)} == set()
