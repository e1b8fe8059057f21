"""Every kernel, as an op in `torch.ops.dsv4_patch`."""

from importlib import import_module
from typing import Any, NamedTuple

import torch

from dsv4_patch.kernels.launch import Variant, recorded
from dsv4_patch.kernels.setting import PUBLISHED, Examples

_NAMES = (
    *("q_norm_rope", "kv_norm_rope_scatter", "output_unrope", "indexer_query", "indexer_keys"),
    *("clamped_swiglu", "hc_head", "hc_pre_norm"),
)
_library = torch.library.Library("dsv4_patch", "FRAGMENT")


class Kernel(NamedTuple):
    op: Any
    source: Any
    reference: Any


def _register(name: str) -> Kernel:
    source, reference = (
        import_module(f"{__package__}.{name}.{part}") for part in ("kernel", "reference")
    )
    _library.define(name + source.SCHEMA)
    _library.impl(name, source.run, "CompositeExplicitAutograd")
    # On meta tensors it only makes its outputs, so it is its own fake.
    _library.impl(name, source.run, "Meta")
    return Kernel(getattr(torch.ops.dsv4_patch, name).default, source, reference)


KERNELS = {name: _register(name) for name in _NAMES}


def published_variants() -> list[Variant]:
    """What Flash and Pro launch, at any number of ranks."""
    with recorded() as variants:
        for kernel in KERNELS.values():
            for setting in PUBLISHED:
                kernel.source.run(*kernel.reference.example(Examples(setting, 1, "meta")))
    return list(dict.fromkeys(variants))
