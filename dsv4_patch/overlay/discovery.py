"""Finds the patches. There is no list: each public module of the package is one patch."""

import importlib
import pkgutil
from pathlib import Path

from dsv4_patch.overlay.declaration import Patch

PATCHES_PACKAGE = "dsv4_patch.patches"


def discover(package_name: str = PATCHES_PACKAGE) -> list[Patch]:
    package = importlib.import_module(package_name)
    owners: dict[str, str] = {}
    patches = []
    for found in pkgutil.walk_packages(package.__path__, f"{package_name}."):
        *folders, leaf = found.name.removeprefix(f"{package_name}.").split(".")
        # Helpers begin with an underscore, and only they may import vllm at their top.
        if found.ispkg or leaf.startswith("_"):
            continue
        patch: Patch = importlib.import_module(found.name).patch
        owner = owners.setdefault(patch.name, found.name)
        if owner != found.name:
            raise ValueError(f"{found.name} declares {patch.name}, which belongs to {owner}")
        patch.area = folders[0].replace("_", "-") if folders else ""
        patches.append(patch)
    return patches


def lock_path(package_name: str = PATCHES_PACKAGE) -> Path:
    return Path(importlib.import_module(package_name).__path__[0], "lock.json")
