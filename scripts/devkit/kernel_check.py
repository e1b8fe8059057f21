"""Runs in a stack. It takes each kernel through Huawei's compiler as far as memory-planned IR.

The one step that it lacks, `hivmc`, comes only with CANN.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import triton

from dsv4_patch.kernels.build import target_for, write_wheel
from dsv4_patch.kernels.catalogue import published_variants
from dsv4_patch.kernels.launch import Variant
from dsv4_patch.kernels.package import TARGETS, Build, package_name, read_package

# A2's and A3's on-chip memories: the vector unit's buffer, and the cube's input and result.
_KIB = {"ub": 192, "cbuf": 512, "cc": 128}
# Memory is planned differently by each version of the compiler.
_LEAST_SPARE = 0.25
# As triton-ascend passes them.
_FLAGS = (
    *("--enable-auto-multi-buffer=true", "--enable-auto-bind-sub-block=true"),
    *("--enable-hfusion-compile=true", "--enable-hivm-compile=true"),
    "--enable-triton-kernel-compile=true",
)
_BUFFER = re.compile(
    r"pointer_cast\((.*?)\) : memref<([\dx]+)x\D+(\d+), #hivm.address_space<(\w+)>>"
)


class Rejected(Exception):
    pass


def device_ir(variant: Variant, soc: str, folder: Path) -> str:
    target, backend = target_for(soc)
    without_mode = backend["_parse_linalg_metadata"]

    def stop_here(linalg: str, metadata: Any, options: Any) -> bytes:
        return bytes(without_mode(linalg, metadata)[0], "utf-8")

    backend["linalg_to_bin_enable_npu_compile_A2_A3"] = stop_here
    folder.mkdir()
    (lowered := folder / "kernel.mlir").write_bytes(triton.compile(variant.source, target).kernel)
    spec = find_spec("ascendnpuir")
    assert spec
    compiler = Path(str(spec.origin)).with_name("bin") / "bishengir-compile"
    options = (f"--target={target.arch}", *_FLAGS, f"--save-temps={folder}", f"-o={folder}/kernel")
    done = subprocess.run([compiler, lowered, *options], capture_output=True, text=True)
    # Its status says nothing, as it always fails to find hivmc.
    errors = [each for each in re.findall(r"error: (.*)", done.stderr) if "hivmc" not in each]
    if errors or not (planned := folder / "module.hivm.opt.mlir").exists():
        raise Rejected("; ".join(errors) or done.stderr)
    return planned.read_text()


def spare_share(ir: str) -> float:
    """The share of the fullest on-chip memory that is still free."""
    buffers = _BUFFER.findall(ir)
    if not buffers or len(buffers) != ir.count("pointer_cast("):
        raise Rejected("its memory plan cannot be read")
    ends = (
        (int(start) + prod(map(int, shape.split("x"))) * int(bits) / 8) / (_KIB[memory] * 1024)
        for starts, shape, bits, memory in buffers
        for start in re.findall(r"%c(\d+)_i64", starts)
    )
    return float(1 - max(ends))


def check(soc: str, folder: Path) -> bool:
    """Checks the kernels for one SoC. The results are also packed, and read back."""
    files, all_fit = {}, True
    for variant in published_variants():
        try:
            ir = device_ir(variant, soc, folder / f"{soc}-{variant.name}")
            files[f"{variant.name}/kernel.mlir"] = ir.encode()
            fits, said = (spare := spare_share(ir)) >= _LEAST_SPARE, f"{spare:.0%} spare"
        except Rejected as error:
            fits, said = False, str(error)
        print(f"{'ok' if fits else 'FAILED':6} {soc} {variant.name}: {said}", flush=True)
        all_fit &= fits
    build = Build.here(soc)
    shutil.unpack_archive(write_wheel(folder, build, files), folder, "zip")
    read_package(folder / package_name(soc), build)
    return all_fit


def main() -> int:
    with TemporaryDirectory() as folder:
        # These are not binaries, and must never reach the cache that a server reads.
        os.environ["TRITON_CACHE_DIR"] = folder
        results = [check(soc, Path(folder)) for soc in TARGETS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
