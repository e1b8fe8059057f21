"""The chains of attention's ops that a kernel can replace.

Each function here starts a chain of attention's ops, and returns a `Deferred` for the rest.

The chain's last op launches the kernel, on whichever stream upstream has chosen for that op.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsv4_patch.kernels.deferred import Deferred, TorchOp, expect, name_contains

_ROPE, _SCATTER, _QUANTISE = "inplace_partial_rotary_mul", "scatter_nd_update", "npu_dynamic_quant"
_ops = torch.ops.dsv4_patch


def skip_rope(angles: Tensor, note: Callable[[Tensor, Tensor], None] | None = None) -> Deferred:
    """Returns cosines or sines that cancel the RoPE op they are passed to, as a kernel applies it.

    `note` is given that op's cosines and sines.
    """

    def skip(op: TorchOp, x: Tensor, cos: Tensor, sin: Tensor, **_: Any) -> None:
        expect(op, _ROPE)
        if note:
            note(cos, sin)

    return Deferred(angles, skip)


def q_norm_rope(q: Tensor, epsilon: float) -> Deferred:
    def rope_or_attend(op: TorchOp, *args: Any, **kwargs: Any) -> Any:
        if name_contains(op, _ROPE):
            return _ops.q_norm_rope(q, *args[1:3], epsilon)
        return op(*args, **kwargs)

    return Deferred(q, rope_or_attend)


def kv_norm_rope_scatter(kv: Tensor, weight: Tensor, epsilon: float) -> Deferred:
    angles: list[Tensor] = []

    def rope_or_store(op: TorchOp, *args: Any, **_: Any) -> None:
        if name_contains(op, _ROPE):
            angles.extend(args[1:3])
            return
        expect(op, _SCATTER)
        cache, slots = args[:2]
        _ops.kv_norm_rope_scatter(kv, weight, *angles, slots, cache, epsilon)

    return Deferred(kv, rope_or_store)


def output_unrope(attended: Tensor, cos: Tensor, sin: Tensor) -> Deferred:
    def copy_and_undo_rope(op: TorchOp, output: Tensor, tokens: slice, attended: Tensor) -> None:
        expect(op, "__setitem__")
        _ops.output_unrope(attended, cos[tokens], sin[tokens], output[tokens])

    return Deferred(attended, copy_and_undo_rope)


def indexer_query(q: Tensor, cos: Tensor, sin: Tensor, hadamard: Tensor) -> Deferred:
    def quantise(op: TorchOp, q: Tensor, **_: Any) -> Any:
        expect(op, _QUANTISE)
        return _ops.indexer_query(q, cos, sin, hadamard)

    return Deferred(q, quantise)


def indexer_keys(keys: Tensor, hadamard: Tensor) -> Deferred:
    caches = []

    def quantise_or_store(op: TorchOp, *args: Any, **_: Any) -> Any:
        if name_contains(op, _QUANTISE):
            return Deferred(keys, quantise_or_store), Deferred(keys[..., 0], quantise_or_store)
        expect(op, _SCATTER)
        # Upstream stores the int8 values first, and then their scales.
        caches.append(args[0])
        return _ops.indexer_keys(keys, hadamard, args[1], *caches) if len(caches) == 2 else None

    return Deferred(keys, quantise_or_store)
