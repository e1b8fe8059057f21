"""Norms, rotations, scatters and the like."""

import torch
import torch.nn.functional as F

from dsv4_twin.ops.contract import require, unwritten


def normalised(x, eps):
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rotated(x, cos, sin):
    """Adjacent channels are a pair, and the tables hold each angle twice."""
    swapped = torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    return x.float() * cos.float() + swapped.float() * sin.float()


def rms_norm(x, gamma, epsilon):
    inverse_rms = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x.float() * inverse_rms * gamma.float()).to(x.dtype), inverse_rms


def add_rms_norm(x1, x2, gamma, beta, epsilon):
    require(beta is None, "no bias")
    total = x1 + x2
    return *rms_norm(total, gamma, epsilon), total


def rms_norm_cast(x, gamma, epsilon):
    y = rms_norm(x, gamma, epsilon)[0]
    return y, y.to(torch.float32, copy=True)


def unweighted_rms_norm(x, epsilon):
    return normalised(x, epsilon).to(x.dtype)


def scale_and_add(x, y, scale):
    return (x.float() * scale + y.float()).to(x.dtype)


def swiglu(x):
    gate, up = x.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


def clipped_swiglu(x, interleaved, alpha, limit, bias):
    require(not interleaved, "the gate as the first half")
    gate, up = x.float().chunk(2, dim=-1)
    gate = gate.clamp(max=limit)
    return (gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + bias)).to(x.dtype)


def rotate(x, r1, r2, rotary_mode):
    require(rotary_mode == "interleave", "interleaved pairs")
    return rotated(x, r1, r2).to(x.dtype)


def rotate_slice_in_place(x, r1, r2, rotary_mode, partial_slice, negate_sin=False):
    require(rotary_mode == "interleave", "interleaved pairs")
    require(len(r1) == len(r2) == len(x), f"one angle row a token: {len(r1)} for {len(x)}")
    part = x[..., slice(*partial_slice)]
    part.copy_(rotated(part, r1, -r2 if negate_sin else r2))


def scatter_rows_in_place(x, indices, updates):
    """Callers rely on -1 being skipped."""
    rows = indices[:, 0].long()
    require(bool(((rows >= -1) & (rows < len(x))).all()), f"rows below {len(x)}: {rows.tolist()}")
    require(updates.dtype == x.dtype, f"updates of {x.dtype}, not {updates.dtype}")
    x[rows[rows >= 0]] = _one_for_each(indices, updates, x.shape[1:])[rows >= 0]


def scatter_pages_in_place(var, indices, update):
    """An index is a block and a row. A negative one is skipped."""
    require(update.dtype == var.dtype, f"updates of {var.dtype}, not {update.dtype}")
    kept = (indices >= 0).all(dim=1)
    blocks, rows = indices[kept].long().unbind(1)
    require(bool((blocks < len(var)).all()), f"blocks below {len(var)}: {blocks.tolist()}")
    var[blocks, rows] = _one_for_each(indices, update, var.shape[2:])[kept]


def _one_for_each(indices, updates, shape):
    """Callers rely on the two lists' lengths being free to differ."""
    values, count = (
        unwritten(len(indices), *shape, dtype=updates.dtype),
        min(len(indices), len(updates)),
    )
    values[:count] = updates[:count].reshape(count, *shape)
    return values


def transpose_batch_matmul(x, weight, bias, scale, perm_x1, perm_x2, perm_y, batch_split_factor):
    require(bias is None and scale is None and batch_split_factor == 1, "a plain matmul")
    product = x.permute(perm_x1).float() @ weight.permute(perm_x2).float()
    return product.permute(perm_y).contiguous().to(x.dtype)


def matmul_add(x, weight, total):
    total += x.float().T @ weight.float()


def format_cast(x, acl_format, **_):
    """The NZ layout is not modelled."""
    return x.clone()
