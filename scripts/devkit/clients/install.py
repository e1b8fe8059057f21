"""Installs the pinned clients from npm and PyPI."""

import os
import sys
from pathlib import Path

from devkit.cache import CACHE, cached, digest, run, step
from devkit.tools import RESOLVE_AS_OF, conda_install, pip_install, uv

_FOLDER = CACHE / "clients"
_NODE = "nodejs 24.*"


def node_folder() -> Path:
    """The folder that has `node` and `npm`."""

    def build(folder: Path) -> None:
        with step("installing Node.js"):
            conda_install(folder, _NODE)

    return cached(_FOLDER / "node", _NODE, build) / "bin"


def from_npm(name: str, *packages: str) -> Path:
    """Returns the `node_modules` folder."""
    node = node_folder()

    def build(folder: Path) -> None:
        with step(f"installing {name}"):
            run(
                *(node / "npm", "install", "--prefix", folder, "--before", RESOLVE_AS_OF),
                *("--cache", CACHE / "downloads" / "npm", "--no-update-notifier", "--no-audit"),
                # Installing needs the network, so no code of a client may run yet.
                "--ignore-scripts",
                *packages,
                PATH=f"{node}{os.pathsep}{os.environ['PATH']}",
            )

    return cached(_FOLDER / name, digest(packages, RESOLVE_AS_OF), build) / "node_modules"


def from_pypi(name: str, *packages: str) -> Path:
    """Returns the Python of an environment that has only these packages."""

    def build(folder: Path) -> None:
        with step(f"installing {name}"):
            uv("venv", "--python", sys.executable, folder)
            pip_install(folder / "bin" / "python", *packages)

    return cached(_FOLDER / name, digest(packages, RESOLVE_AS_OF), build) / "bin" / "python"
