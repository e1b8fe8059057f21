"""Registers each folder that has a `kernel.py` as an op in `torch.ops.dsv4_patch`."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch._ops import OpOverload

from dsv4_patch.kernels.launch import Variant, recorded
from dsv4_patch.kernels.package import ROOT, kernel_folders
from dsv4_patch.kernels.setting import PUBLISHED, Examples

_library = torch.library.Library("dsv4_patch", "FRAGMENT")


class Kernel(NamedTuple):
    op: OpOverload
    source: ModuleType
    reference: ModuleType


def _register(folder: Path) -> Kernel:
    name, package = folder.name, ".".join((__package__, *folder.relative_to(ROOT).parts))
    source, reference = (import_module(f"{package}.{part}") for part in ("kernel", "reference"))
    _library.define(name + source.SCHEMA)
    _library.impl(name, source.run, "CompositeExplicitAutograd")
    # On meta tensors, `run` only makes its outputs. So it also serves as the op's fake.
    _library.impl(name, source.run, "Meta")
    return Kernel(getattr(torch.ops.dsv4_patch, name).default, source, reference)


KERNELS = {folder.name: _register(folder) for folder in kernel_folders()}


def published_variants() -> list[Variant]:
    """Returns the variants that V4-Flash and V4-Pro launch, with any number of ranks."""
    with recorded() as variants:
        for kernel in KERNELS.values():
            for setting in PUBLISHED:
                kernel.source.run(*kernel.reference.example(Examples(setting, 1, "meta")))
    return list(dict.fromkeys(variants))
