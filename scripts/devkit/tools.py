"""The development tools, installed with nothing but the caller's pip."""

import sys
from pathlib import Path

from devkit.cache import CACHE, REPO, cached, digest, run, step

UV = "uv==0.14.0"
# Resolving as of a fixed day keeps a cold build from changing with other people's releases.
RESOLVE_AS_OF = "2026-12-30"


def uv(*arguments: str | Path, **variables: str) -> None:
    def install(folder: Path) -> None:
        with step("installing uv"):
            run(sys.executable, "-m", "pip", "install", "--target", folder, UV)

    program = cached(CACHE / "uv", UV, install) / "bin" / "uv"
    run(program, *arguments, UV_CACHE_DIR=str(CACHE / "downloads" / "uv"), **variables)


def pip_install(python: Path, *arguments: str | Path, **variables: str) -> None:
    uv(
        *("pip", "install", "--python", python, "--exclude-newer", RESOLVE_AS_OF),
        *arguments,
        **variables,
    )


def tools_python() -> Path:
    """An interpreter that has requirements-dev.txt and no vllm."""
    requirements = REPO / "requirements-dev.txt"

    def build(folder: Path) -> None:
        uv("venv", "--python", sys.executable, folder)
        with step("installing the development tools"):
            pip_install(folder / "bin" / "python", "--compile-bytecode", "-r", requirements)

    recipe = digest(RESOLVE_AS_OF, files=[requirements])
    return cached(CACHE / "tools", recipe, build) / "bin" / "python"


def conda_install(prefix: Path, *specs: str) -> None:
    installer = Path(__file__).with_name("conda_install.py")
    run(tools_python(), installer, prefix, CACHE / "downloads" / "conda", *specs)


def actionlint() -> Path:
    def install(folder: Path) -> None:
        with step("installing actionlint"):
            conda_install(folder, "actionlint")

    return cached(CACHE / "actionlint", "actionlint", install) / "bin" / "actionlint"
