"""Compiles the IR that Huawei's compiler would be given into a shared library."""

import os
import platform
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from dsv4_twin import ledger
from dsv4_twin.faults import faulty_kernel
from dsv4_twin.triton_device import VARIABLE

_TO_BUFFERS = (
    *("--convert-elementwise-to-linalg", "--empty-tensor-to-alloc-tensor"),
    "--one-shot-bufferize=allow-return-allocs-from-loops=true",
    *("--buffer-deallocation-pipeline", "--convert-bufferization-to-memref"),
)
_TO_LLVM = (
    *("--convert-linalg-to-loops", "--expand-strided-metadata", "--lower-affine"),
    *("--arith-expand=include-bf16=true", "--convert-scf-to-cf", "--convert-math-to-llvm"),
    *("--convert-arith-to-llvm", "--finalize-memref-to-llvm", "--convert-func-to-llvm"),
    *("--convert-cf-to-llvm", "--reconcile-unrealized-casts"),
)
_THIS_MACHINE = (f"-mtriple={platform.machine()}-linux-gnu", "-mcpu=native")
# MLIR's own strided copy needs its runtime library.
_COPY = re.compile(r"memref\.copy (%\w+), (%\w+) : (memref<.*>) to (memref<.*>)")


def last_stage(linalg, metadata, options):
    from triton.backends.ascend.compiler import _parse_linalg_metadata

    ledger.count("kernels compiled", 1)
    ir = _parse_linalg_metadata(linalg, metadata)[0]
    if metadata["kernel_name"] == faulty_kernel("UNCOMPILABLE"):
        raise RuntimeError("ub overflow")
    ir = _run("mlir-opt", *_TO_BUFFERS, given=re.sub(r".*annotation\.mark.*", "", ir))
    ir = _run("mlir-opt", *_TO_LLVM, given=_COPY.sub(r"linalg.copy ins(\1 : \3) outs(\2 : \4)", ir))
    with TemporaryDirectory() as folder:
        code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        ir = _run("mlir-translate", "--mlir-to-llvmir", given=ir)
        ir = _run("opt", "-O3", "-S", *_THIS_MACHINE, given=ir)
        _run("llc", *_THIS_MACHINE, "-filetype=obj", "-relocation-model=pic", "-o", code, given=ir)
        _run("ld.lld", "-shared", code, "-o", library)
        return library.read_bytes()


def _run(tool, *arguments, given=""):
    program = Path(os.environ[VARIABLE], "llvm", "bin", tool)
    done = subprocess.run([program, *arguments], input=given, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout
