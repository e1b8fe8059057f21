"""One upstream symbol or registry entry, and the edits that are on it."""

import inspect
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dsv4_patch.boot import WATCHED_PACKAGES
from dsv4_patch.overlay.declaration import Edit
from dsv4_patch.overlay.seams import Symbol
from dsv4_patch.overlay.wrappers import wraps_ours

_ABSENT = object()


class Site:
    def __init__(self, target: Symbol, key: str | None) -> None:
        self._target = target
        self._key = key
        self._original: Any = _ABSENT
        self._written: Any = _ABSENT
        # Each edit's result is kept, since a subclass that was made twice would be two classes.
        self._layers: list[tuple[Edit, Any]] = []

    @property
    def edits(self) -> list[Edit]:
        return [edit for edit, _ in self._layers]

    def is_ours(self) -> bool:
        """Whether a call of the live symbol still reaches our last edit."""
        return wraps_ours(self._read(), self._layers[-1][1])

    def set_edits(self, edits: list[Edit]) -> None:
        """Applies exactly these edits, later ones around earlier ones, or restores the original."""
        former_original = self._original
        if not self._layers:
            self._original = self._written = self._read()
            if self._original is _ABSENT and self._key is None:
                raise AttributeError(f"{self._target} does not exist")
        value, layers = self._original, []
        for depth, edit in enumerate(edits):
            is_unchanged = self.edits[: depth + 1] == edits[: depth + 1]
            value = self._layers[depth][1] if is_unchanged else edit.make(value)
            layers.append((edit, value))
        self._install(layers, former_original)

    @contextmanager
    def without(self, edits: Collection[Edit]) -> Iterator[None]:
        """Takes these edits off, and afterwards puts the very same values back."""
        layers = self._layers
        self.set_edits([each for each in self.edits if each not in edits])
        try:
            yield
        finally:
            self._install(layers, self._original)

    def _install(self, layers: list[tuple[Edit, Any]], former_original: Any) -> None:
        value = layers[-1][1] if layers else self._original
        # If other code has replaced our value, its value stays.
        if self._read() is self._written:
            self._write(value)
            if self._key is None and len(self._target.path) == 1:
                self._repair_aliases(value, former_original, {edit.after for edit, _ in layers})
            self._written = value
        self._layers = layers

    def _resolve(self, path: Sequence[str]) -> Any:
        found: Any = sys.modules.get(self._target.module)
        for name in path:
            # getattr could run a module's __getattr__, which may import a hardware back end.
            owner, found = found, inspect.getattr_static(found, name, _ABSENT)
            if inspect.ismemberdescriptor(found) and not inspect.isclass(owner):
                found = getattr(owner, name, _ABSENT)
        return found

    def _read(self) -> Any:
        found = self._resolve(self._target.path)
        return found if self._key is None or found is _ABSENT else found.get(self._key, _ABSENT)

    def _write(self, value: Any) -> None:
        *outer, name = self._target.path
        if self._key is None:
            setattr(self._resolve(outer), name, value)
        elif value is _ABSENT:
            del self._resolve(self._target.path)[self._key]
        else:
            self._resolve(self._target.path)[self._key] = value

    def _repair_aliases(self, value: Any, former_original: Any, patchers: set[str | None]) -> None:
        """Points the copies that `from x import y` has made at the new value.

        In an import cycle, such a copy is made before we can patch the symbol. Copies of a value
        that a reload or vllm-ascend has since replaced are repaired too, except the one that
        vllm-ascend keeps in order to call the original.
        """
        for module_name, namespace in _upstream_namespaces():
            stale = [self._written] if module_name in patchers else [self._written, former_original]
            # Equal constants are one object, so for them identity would prove nothing.
            stale_ids = {id(each) for each in stale if callable(each)}
            namespace.update({k: value for k, v in list(namespace.items()) if id(v) in stale_ids})


def _upstream_namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in list(sys.modules.items()):
        if module is not None and name.partition(".")[0] in WATCHED_PACKAGES:
            yield name, vars(module)
