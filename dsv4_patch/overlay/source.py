"""Reads upstream's source without importing it."""

import ast
import importlib.metadata
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from dsv4_patch.boot import WATCHED_PACKAGES
from dsv4_patch.overlay.declaration import Symbol


class Upstream:
    def __init__(self, roots: Mapping[str, Path]) -> None:
        """`roots` gives the folder of each top-level package that is present."""
        self.roots = roots
        self._modules: dict[str, list[ast.AST]] = {}

    @classmethod
    def installed(cls) -> "Upstream":
        specs = {name: importlib.util.find_spec(name) for name in WATCHED_PACKAGES}
        return cls({name: Path(s.origin).parent for name, s in specs.items() if s and s.origin})

    def definitions(self, symbol: Symbol) -> list[ast.AST]:
        """Every statement that binds the symbol, as overloads and branches may make several."""
        if symbol.module not in self._modules:
            self._modules[symbol.module] = self._parse(symbol.module)
        found = self._modules[symbol.module]
        for name in symbol.path:
            found = [each for scope in found for each in _bindings(_children(scope), name)]
        return found

    def _parse(self, module: str) -> list[ast.AST]:
        package, *inner = module.split(".")
        if package not in self.roots:
            return []
        stem = self.roots[package].joinpath(*inner)
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                return [ast.parse(path.read_bytes(), path)]
        return []


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _children(node: ast.AST) -> Iterator[ast.AST]:
    return (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr))


def _bindings(statements: Iterable[ast.AST], name: str) -> Iterator[ast.AST]:
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if statement.name == name:
                yield statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                yield statement
        else:
            yield from _bindings(_children(statement), name)
