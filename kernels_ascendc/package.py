"""Finds an installed op package that fits this machine. This module needs no torch or Triton.

An op package holds compiled kernels. It is the folder `dsv4_patch_ops_<soc>`, with a
`manifest.json` and one subfolder per variant.
"""

import hashlib
import json
import os
import platform
import re
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent
FORMAT = 1
MANIFEST = "manifest.json"
# The card to compile for, in each family. The cards of a family share one instruction set.
TARGETS = {"A2": "Ascend910B3", "A3": "Ascend910_9391"}


class UnusablePackage(Exception):
    pass


class Build(NamedTuple):
    """Everything that a compiled kernel depends on. The fields are keys in the manifest."""

    soc: str
    cann: str
    triton: str
    sources: str

    @classmethod
    def here(cls, soc: str) -> "Build":
        return cls(soc, cann_version() or "unknown", version("triton-ascend"), source_hash())


class OpPackage(NamedTuple):
    folder: Path
    files: list[str]

    def files_of(self, variant: str) -> dict[str, str]:
        paths = (self.folder / each for each in self.files if each.startswith(f"{variant}/"))
        return {path.name: str(path) for path in paths}


def package_name(soc: str) -> str:
    return f"dsv4_patch_ops_{soc.lower()}"


def installed_package(build: Build) -> OpPackage | None:
    """Returns the installed package, or None. Raises `UnusablePackage` if it does not fit."""
    for soc in (build.soc, *TARGETS):
        if (spec := find_spec(package_name(soc))) and spec.submodule_search_locations:
            return read_package(Path(next(iter(spec.submodule_search_locations))), build)
    return None


def read_package(folder: Path, build: Build) -> OpPackage:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            problems = [f"its manifest has format {manifest['format']!r}, not {FORMAT}"]
        else:
            problems = [*_mismatches(manifest["build"], build), *_damage(folder, manifest["files"])]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        problems = [f"it is damaged: {error!r}"]
    if problems:
        raise UnusablePackage(f"the op package {folder} is not loaded: {'; '.join(problems)}")
    return OpPackage(folder, list(manifest["files"]))


def manifest_for(build: Build, files: dict[str, bytes]) -> bytes:
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(files.items())}
    return json.dumps(
        {"format": FORMAT, "build": build._asdict(), "files": hashes}, indent=2
    ).encode()


def kernel_folders() -> list[Path]:
    return sorted(path.parent for path in ROOT.rglob("kernel.py"))


def source_hash() -> str:
    sources = (ROOT / "parts.py", *(folder / "kernel.py" for folder in kernel_folders()))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()


def cann_version() -> str | None:
    if home := os.environ.get("ASCEND_HOME_PATH"):
        record = Path(home, f"{platform.machine()}-linux", "ascend_toolkit_install.info")
        if record.is_file() and (line := re.search(r"^version=(\S+)", record.read_text(), re.M)):
            return line[1]
    return None


def _mismatches(built: dict[str, str], build: Build) -> Iterator[str]:
    names = {"soc": "the SoC", "cann": "CANN", "triton": "triton-ascend", "sources": "the sources"}
    for field, here in build._asdict().items():
        if built[field] != here:
            yield f"it is for {names[field]} {built[field]:.16}, not {here:.16}"


def _damage(folder: Path, files: dict[str, str]) -> Iterator[str]:
    for name, expected in files.items():
        if hashlib.sha256((folder / name).read_bytes()).hexdigest() != expected:
            yield f"{name} is damaged"
