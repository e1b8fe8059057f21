"""Whether two ways of running a kernel agree."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# As shares of a value, and of the values' RMS. A stock chain rounds to bf16 after each of its ops.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-6, torch.float32: 2**-9}
_FLIPPED_CODES = 0.25


def outcome(op: Any, run: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
    """What `run` returns, and what it leaves in the arguments that `op` writes to."""
    declared = zip(arguments, op._schema.arguments, strict=True)
    written = [each for each, parameter in declared if parameter.alias_info]
    tensors = filter(torch.is_tensor, tree_leaves((run(*arguments), written)))
    return [tensor.cpu() for tensor in tensors]


def disagreement(found: list[Any], expected: list[Any], strictness: float = 1) -> str | None:
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"tensor {index} is {ours.dtype} {list(ours.shape)}"
        errors, sizes = (ours.float() - theirs.float()).abs(), theirs.float().abs()
        if ours.is_floating_point():
            allowed = _TOLERANCES[ours.dtype] / strictness * (sizes + sizes.square().mean().sqrt())
            is_close = (errors <= allowed).all()
        else:
            is_close = (
                errors.max() * strictness <= 2 and errors.mean() * strictness <= _FLIPPED_CODES
            )
        if not is_close:
            return f"tensor {index} is off by up to {errors.max():.3g}"
    return None
