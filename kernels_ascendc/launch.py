"""Compiles a kernel once for its argument types and constants, and launches it.

Triton's own launcher would compile it again when an integer argument is 1 or a multiple of 16.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler.compiler import ASTSource, CompiledKernel

from dsv4_patch.kernels.package import OpPackage

_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int8: "*i8",
    torch.int32: "*i32",
    int: "i32",
    float: "fp32",
}
_recorded: list["Variant"] | None = None
_package: OpPackage | None = None


class Variant(NamedTuple):
    """A kernel with fixed argument types and constants. Each variant is compiled once."""

    function: triton.JITFunction
    types: tuple[str, ...]
    constants: tuple[tuple[str, int], ...]

    @property
    def name(self) -> str:
        pointers = (each[1:] for each in self.types if each.startswith("*"))
        constants = (f"{name.lower()}{value:d}" for name, value in self.constants)
        return "-".join((self.function.__name__, *pointers, *constants))

    @property
    def source(self) -> ASTSource:
        signature = dict(zip(self.function.arg_names, self.types, strict=False))
        return ASTSource(self.function, signature, dict(self.constants))


def launch(
    function: triton.JITFunction,
    tiles: int,
    *arguments: Any,
    cores: str = "num_vectorcore",
    **constants: int,
) -> None:
    """Launches a kernel, with `tiles` shared among the cores. Meta tensors launch nothing."""
    if arguments[0].is_meta and _recorded is None:
        return
    types = tuple(_TYPES[getattr(each, "dtype", type(each))] for each in arguments)
    variant = Variant(function, types, tuple(constants.items()))
    if _recorded is not None:
        _recorded.append(variant)
    elif tiles:
        compiled(variant)[min(tiles, _device_properties()[cores]), 1, 1](*arguments)


@cache
def compiled(variant: Variant) -> CompiledKernel:
    if _package and (files := _package.files_of(variant.name)):
        return CompiledKernel(variant.source, files, variant.name)
    return triton.compile(variant.source)


def load_from(package: OpPackage | None) -> None:
    """Takes compiled variants from this package. Any other is compiled at its first launch."""
    global _package
    _package = package


@contextmanager
def recorded() -> Iterator[list[Variant]]:
    """Collects the variants that `launch` is asked for, and launches none of them."""
    global _recorded
    _recorded = []
    try:
        yield _recorded
    finally:
        _recorded = None


@cache
def _device_properties() -> Any:
    driver = triton.runtime.driver.active
    return driver.utils.get_device_properties(driver.get_current_device())
