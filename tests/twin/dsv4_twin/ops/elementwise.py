"""Norms, rotations, scatters and the like."""

import torch
import torch.nn.functional as F

from dsv4_twin.ops.contract import require, unwritten


def normalised(x, eps):
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rotated(x, cos, sin):
    """Adjacent channels are a pair, and the tables hold each angle twice."""
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    return x.float() * cos.float() + turned.float() * sin.float()


def rms_norm(x, gamma, epsilon):
    inverse_rms = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x.float() * inverse_rms * gamma.float()).to(x.dtype), inverse_rms


def unweighted_rms_norm(x, epsilon):
    return normalised(x, epsilon).to(x.dtype)


def scale_and_add(x, y, scale):
    return (x.float() * scale + y.float()).to(x.dtype)


def swiglu(x):
    gate, up = x.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


def rotate_slice_in_place(x, r1, r2, rotary_mode, partial_slice):
    require(rotary_mode == "interleave", "interleaved pairs")
    require(len(r1) == len(r2) == len(x), f"one angle row a token: {len(r1)} for {len(x)}")
    part = x[..., slice(*partial_slice)]
    part.copy_(rotated(part, r1, r2))


def scatter_rows_in_place(x, indices, updates):
    """Callers rely on -1 being skipped, and on the two lists' lengths being free to differ."""
    rows, count = indices[:, 0].long(), min(len(indices), len(updates))
    require(bool(((rows >= -1) & (rows < len(x))).all()), f"rows below {len(x)}: {rows.tolist()}")
    require(updates.dtype == x.dtype, f"updates of {x.dtype}, not {updates.dtype}")
    values = unwritten(len(rows), *x.shape[1:], dtype=x.dtype)
    values[:count] = updates[:count].reshape(count, *x.shape[1:])
    x[rows[rows >= 0]] = values[rows >= 0]


def transpose_batch_matmul(x, weight, bias, scale, perm_x1, perm_x2, perm_y, batch_split_factor):
    require(bias is None and scale is None and batch_split_factor == 1, "a plain product")
    product = x.permute(perm_x1).float() @ weight.permute(perm_x2).float()
    return product.permute(perm_y).contiguous().to(x.dtype)


def matmul_add(x, weight, total):
    total += x.float().T @ weight.float()


def format_cast(x, acl_format):
    """The NZ layout is not modelled."""
    return x.clone()
