"""Finds the patches. There is no list: each public module of the package is one patch."""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from dsv4_patch.overlay.declaration import Patch

PATCHES_PACKAGE = "dsv4_patch.patches"


def discover(
    package_name: str = PATCHES_PACKAGE, on_error: Callable[[str, Exception], None] | None = None
) -> list[Patch]:
    """Loads every patch. A module that fails goes to `on_error`, or else its error is raised."""
    owners: dict[str, str] = {}
    patches = []
    for module, patch in _declarations(package_name, on_error):
        owner = owners.setdefault(patch.name, module)
        if owner != module:
            raise ValueError(f"{module} declares {patch.name}, which belongs to {owner}")
        *folders, _ = module.removeprefix(f"{package_name}.").split(".")
        patch.area = folders[0].replace("_", "-") if folders else ""
        patches.append(patch)
    return patches


def discover_or_stand_in(
    expected: Collection[str], package_name: str = PATCHES_PACKAGE
) -> list[Patch]:
    """Finds the patches, and makes a drifted placeholder for each that cannot be loaded.

    `expected` names the patches that were shipped, so that a lost file is noticed too.
    """
    errors: dict[str, Exception] = {}
    loaded = discover(package_name, errors.__setitem__)
    lost = sorted(set(expected) - {patch.name for patch in loaded})
    causes = [f"{module} cannot be loaded: {error!r}" for module, error in errors.items()]
    cause = causes[0] if causes else "its file is missing"

    def affects(config: Any) -> bool:
        """Assumes that a lost patch affects every server that any other patch affects."""
        return any(patch.affects(config) for patch in loaded)

    return loaded + [
        Patch(
            name,
            symptom="the bug that it fixes is back.",
            releases={},
            upstream="",
            delete_when="",
            affects=affects,
            load_error=f"{cause}; install dsv4-patch again",
        )
        for name in lost or errors
    ]


def lock_path(package_name: str = PATCHES_PACKAGE) -> Path:
    return Path(importlib.import_module(package_name).__path__[0], "lock.json")


def _declarations(
    package_name: str, on_error: Callable[[str, Exception], None] | None
) -> Iterator[tuple[str, Patch]]:
    # pkgutil.walk_packages would silently skip a folder that fails to import.
    for found in pkgutil.iter_modules(importlib.import_module(package_name).__path__):
        # Helpers begin with an underscore, and only they may import vllm at their top.
        if found.name.startswith("_"):
            continue
        module = f"{package_name}.{found.name}"
        try:
            if found.ispkg:
                yield from _declarations(module, on_error)
            else:
                yield module, importlib.import_module(module).patch
        except Exception as error:
            if on_error is None:
                raise
            on_error(module, error)
