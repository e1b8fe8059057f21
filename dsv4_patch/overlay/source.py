"""Reads upstream's source without importing it."""

import ast
import importlib.metadata
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from dsv4_patch.boot import WATCHED_PACKAGES
from dsv4_patch.overlay.declaration import Edit, Patch
from dsv4_patch.overlay.evidence import Has, Lacks, NeverMentions
from dsv4_patch.overlay.seams import Seam, Symbol
from dsv4_patch.overlay.statements import contains


class Upstream:
    def __init__(self, roots: Mapping[str, Path]) -> None:
        """`roots` gives the folder of each top-level package that is present."""
        self.roots = roots
        self._modules: dict[str, list[ast.AST]] = {}
        self._is_defined: dict[Symbol, bool] = {}
        self._holds: dict[Has | Lacks | NeverMentions, bool] = {}

    @classmethod
    def installed(cls) -> "Upstream":
        specs = {name: importlib.util.find_spec(name) for name in WATCHED_PACKAGES}
        return cls({name: Path(s.origin).parent for name, s in specs.items() if s and s.origin})

    def definitions(self, symbol: Symbol) -> list[ast.AST]:
        """Returns the statements that bind a symbol. Overloads and branches may make several."""
        found = self._modules.get(symbol.module)
        if found is None:
            found = self._modules[symbol.module] = self._parse(symbol.module)
        for name in symbol.path:
            found = [each for scope in found for each in _bindings(_children(scope), name)]
        return found

    def find(self, seam: Seam) -> Symbol | None:
        """Returns the place where this release keeps the symbol, if it has one."""
        return next((place for place in seam.places if self._has(place)), None)

    def shows(self, condition: Has | Lacks | NeverMentions) -> bool:
        if condition not in self._holds:
            self._holds[condition] = self._look_for(condition)
        return self._holds[condition]

    def edits(self, patch: Patch) -> list[Edit]:
        """Returns the edits of a patch that apply to this release."""
        return [edit for edit in patch.edits if self._is_for(edit)]

    def text(self, module: str) -> str:
        """Returns a module's source, or an empty string if this release has no such module."""
        path = self._file(module)
        return path.read_text("utf-8") if path else ""

    def drop_syntax_trees(self) -> None:
        """Frees the parsed modules, which each full garbage collection would otherwise walk."""
        self._modules.clear()

    def _look_for(self, condition: Has | Lacks | NeverMentions) -> bool:
        if isinstance(condition, Lacks):
            return self.find(condition.seam) is None
        if isinstance(condition, NeverMentions):
            return self._never_mentions(condition.package, condition.word)
        places = list(filter(self._has, condition.seam.places))
        if not (places and condition.forms):
            return bool(places) or condition.seam.is_optional
        code = map(self.definitions, places)
        return any(contains(each, form) for each in code for form in condition.forms)

    def _never_mentions(self, package: str, word: str) -> bool:
        if not (path := self._file(package)):
            return False
        files = path.parent.rglob("*.py") if path.stem == "__init__" else [path]
        return not any(word.lower().encode() in each.read_bytes().lower() for each in files)

    def _is_for(self, edit: Edit) -> bool:
        is_fixed = edit.seam == Seam((edit.target,))
        return is_fixed or self.find(edit.seam) == edit.target

    def _has(self, symbol: Symbol) -> bool:
        if symbol not in self._is_defined:
            found = self.definitions(symbol) if symbol.path else self._file(symbol.module)
            self._is_defined[symbol] = bool(found)
        return self._is_defined[symbol]

    def _parse(self, module: str) -> list[ast.AST]:
        path = self._file(module)
        return [ast.parse(path.read_bytes(), path)] if path else []

    def _file(self, module: str) -> Path | None:
        package, *inner = module.split(".")
        if package not in self.roots:
            return None
        stem = self.roots[package].joinpath(*inner)
        paths = (stem / "__init__.py", stem.with_suffix(".py"))
        return next((path for path in paths if path.is_file()), None)


def installed_versions() -> dict[str, str | None]:
    return {name: installed_version(name) for name in ("dsv4-patch", "vllm", "vllm-ascend")}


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
