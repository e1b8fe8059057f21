"""Compares the results of two implementations of a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

# The allowed error is this fraction of a value's size plus the tensor's RMS. It is wide because a
# stock chain rounds to bf16 after each op.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-6, torch.float32: 2**-9}
# For int8 values, in steps of one.
_MAX_INT8_ERROR = 2
_MEAN_INT8_ERROR = 0.25


def outcome(op: OpOverload, run: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Tensor]:
    """Calls `run`. Returns its results, and the arguments that `op` writes to."""
    declared = zip(arguments, op._schema.arguments, strict=True)
    written = [each for each, parameter in declared if parameter.alias_info]
    tensors = filter(torch.is_tensor, tree_leaves((run(*arguments), written)))
    return [tensor.cpu() for tensor in tensors]


def disagreement(found: list[Tensor], expected: list[Tensor], strictness: float = 1) -> str | None:
    """Describes the first tensor that differs too much. Returns None if they all agree."""
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"tensor {index} is {ours.dtype} {list(ours.shape)}"
        errors, sizes = (ours.float() - theirs.float()).abs(), theirs.float().abs()
        if ours.is_floating_point():
            allowed = _TOLERANCES[ours.dtype] / strictness * (sizes + sizes.square().mean().sqrt())
            is_close = (errors <= allowed).all()
        else:
            is_close = (
                errors.max() * strictness <= _MAX_INT8_ERROR
                and errors.mean() * strictness <= _MEAN_INT8_ERROR
            )
        if not is_close:
            return f"tensor {index} is off by up to {errors.max():.3g}"
    return None
