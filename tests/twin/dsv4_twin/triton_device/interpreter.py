"""Runs the kernels in Triton's own interpreter. TRITON_INTERPRET=1 must be set from the start."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from dsv4_patch.kernels import launch


class _Interpreted:
    def __init__(self, variant):
        self._function, self._constants = variant.function, dict(variant.constants)

    def __getitem__(self, grid):
        return lambda *arguments: self._function[grid](*arguments, **self._constants)


def _convert(values, source, destination, rounding):
    """Triton's interpreter truncates to bf16, but a device rounds to the nearest even."""
    if source == tl.bfloat16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return torch.tensor(values).bfloat16().view(torch.int16).numpy().view(np.uint16)


def _dot(builder, a, b, total, *rest):
    """Triton's interpreter multiplies the bits of bf16 values as if they were integers."""
    a, b = (_convert(each.data, tl.bfloat16, tl.float32, None) for each in (a, b))
    return interpreter.TensorHandle(a @ b + total.data, tl.float32)


def interpret():
    interpreter._convert_float, interpreter.InterpreterBuilder.create_dot = _convert, _dot
    launch.compiled = _Interpreted
