"""Mooncake's own transfer engine and store, which fall back to TCP where there is no NPU."""

from pathlib import Path

from devkit.cache import CACHE, cached, digest, step
from devkit.stacks import RC3, stack_prefix
from devkit.tools import RESOLVE_AS_OF, conda_install, pip_install

_WHEEL = "mooncake-transfer-engine-non-cuda==0.3.13.post1"
# The wheel links to these and does not bring them.
_LIBRARIES = ("rdma-core", "libnuma", "libcurl")


def mooncake() -> Path:
    """Installs Mooncake. `python/` goes on a stack's path, and `native/lib` on the loader's."""

    def build(folder: Path) -> None:
        python = stack_prefix(RC3) / "bin" / "python"
        with step("installing Mooncake"):
            pip_install(python, "--no-deps", "--target", folder / "python", _WHEEL)
            conda_install(folder / "native", *_LIBRARIES)

    return cached(CACHE / "mooncake", digest(_WHEEL, _LIBRARIES, RESOLVE_AS_OF), build)
