"""Describes an install closely enough that someone without it can fit the patches to it."""

import ast
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.agreement import source_digest
from dsv4_patch.overlay.matching import broken_interfaces, fingerprints
from dsv4_patch.overlay.settings import ENABLE, SKIP
from dsv4_patch.overlay.source import Upstream, installed_version
from dsv4_patch.tools.doctor.card import built_for

_PACKAGES = ("torch", "torch-npu", "transformers", "triton-ascend", "wrapt")
_VARIABLES = (ENABLE, SKIP, "VLLM_VERSION", "SOC_VERSION", "USE_MULTI_BLOCK_POOL")


def describe_build(upstream: Upstream) -> dict[str, Any]:
    return {
        "overlay_digest": source_digest(),
        "python": platform.python_version(),
        "machine": platform.machine(),
        "packages": {name: installed_version(name) for name in _PACKAGES},
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "card": built_for(upstream),
        "sources": {name: _describe_source(folder) for name, folder in upstream.roots.items()},
        "traits": _traits(upstream),
    }


def describe_mismatch(patch: Patch, upstream: Upstream) -> dict[str, Any] | None:
    """Returns what a patch has found in place of the code that it knows."""
    try:
        broken = list(broken_interfaces(patch, upstream))
        seams = (*patch.pinned, *(seam for seam, _ in broken), *(e.seam for e in patch.edits))
        symbols = dict.fromkeys(filter(None, map(upstream.find, seams)))
        return {
            "problems": list(dict.fromkeys(problem for _, problem in broken)),
            "fingerprints": fingerprints(patch, upstream),
            "source": {
                str(symbol): "\n".join(map(ast.unparse, upstream.definitions(symbol)))
                for symbol in symbols
            },
        }
    # The patch's own verdict names the file.
    except SyntaxError:
        return None


def _traits(upstream: Upstream) -> list[str] | None:
    try:
        return [trait.name for trait in Trait if trait.is_found(upstream)]
    except SyntaxError:
        return None


def _describe_source(package: Path) -> dict[str, Any]:
    """The official images keep the git checkout that each package was installed from."""
    checkout = package.parent
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return {"folder": str(package), "commit": None, "edited": None}
    commit = _git(checkout, "rev-parse", "HEAD")
    edited = _git(checkout, "diff", "--name-only", "HEAD", "--", package.name)
    return {"folder": str(package), "commit": commit and commit[0], "edited": edited}


def _git(checkout: Path, *arguments: str) -> list[str] | None:
    done = subprocess.run(["git", "-C", checkout, *arguments], capture_output=True, text=True)
    return None if done.returncode else done.stdout.splitlines()
