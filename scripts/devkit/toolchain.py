"""The parts of the kernels' toolchain that are available without CANN."""

from pathlib import Path

from devkit.cache import CACHE, cached, digest, step
from devkit.stacks import RC3, stack_prefix
from devkit.tools import RESOLVE_AS_OF, conda_install, pip_install

_HUAWEIS = ("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11")
# For running the lowered IR on this machine.
_LLVM = ("mlir 19.*", "llvm-tools 19.*", "lld 19.*")


def kernel_toolchain() -> Path:
    """Installs the toolchain. `python/` goes on a stack's path, and `llvm/bin` has the rest."""

    def build(folder: Path) -> None:
        python = stack_prefix(RC3) / "bin" / "python"
        with step("installing triton-ascend, Huawei's IR compiler and MLIR"):
            pip_install(python, "--no-deps", "--target", folder / "python", *_HUAWEIS)
            conda_install(folder / "llvm", *_LLVM)

    return cached(CACHE / "toolchain", digest(_HUAWEIS, _LLVM, RESOLVE_AS_OF), build)
