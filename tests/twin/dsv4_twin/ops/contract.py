"""What the ops share: refusals, unwritten memory and paged caches."""

import os

import torch

from dsv4_twin import ledger

# The device has no fp32 path, but only fp32 can be compared tightly with an oracle.
EXACT = os.environ.get("DSV4_TWIN_FP32") == "1"
# W8A8's activations are scaled as for int8, but stay in fp32, so that no rounding can be a tie.
UNROUNDED = os.environ.get("DSV4_TWIN_UNROUNDED") == "1"
ACTIVATION_TYPES = (torch.float32,) if EXACT else (torch.bfloat16, torch.float16)


class KernelRefusal(RuntimeError):
    """The real kernel would refuse this call, or its result would be undefined."""


def require(condition, what):
    if not condition:
        raise KernelRefusal(f"the kernel needs {what}")


def require_activations(*tensors):
    types = {tensor.dtype for tensor in tensors}
    require(len(types) == 1 and types <= {*ACTIVATION_TYPES}, f"bf16 or fp16 throughout: {types}")


def require_settings(given, **fixed):
    """Checks arguments for which the kernel, or the twin, supports only one value."""
    for name, value in fixed.items():
        require(given[name] is value or given[name] == value, f"{name}={value}, not {given[name]}")


def require_pages(cache):
    require(cache.shape[1] % 16 == 0 and cache.shape[1] <= 1024, "blocks of 16n rows, up to 1024")


def unwritten(*shape, dtype):
    junk = float("nan") if dtype.is_floating_point else torch.iinfo(dtype).max
    return torch.full(shape, junk, dtype=dtype)


def read_rows(cache, table, start, end):
    """Table entry 0 means unmapped, but no kernel checks it: the read gets block 0."""
    blocks, rows = _locate(cache, table, start, end)
    ledger.count("unmapped reads", int((blocks == 0).sum()))
    return cache[blocks, rows]


def write_rows(cache, table, start, values):
    """A write through table entry 0 is dropped."""
    blocks, rows = _locate(cache, table, start, start + len(values))
    mapped = blocks != 0
    cache[blocks[mapped], rows[mapped]] = values[mapped]


def _locate(cache, table, start, end):
    indices = torch.arange(start, max(start, end))
    return table[indices // cache.shape[1]].long(), indices % cache.shape[1]
