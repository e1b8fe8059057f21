"""Plain torch functions that several kernels' references use. They compute in fp32."""

import torch
from torch import Tensor

from dsv4_patch.kernels.setting import ROTARY_WIDTH


def normalised(x: Tensor, epsilon: float) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)


def with_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to each head's last channels, in adjacent pairs. `x` is [tokens, heads, dim]."""
    kept, rotary = x.float().split((x.shape[-1] - ROTARY_WIDTH, ROTARY_WIDTH), dim=-1)
    swapped = torch.stack((-rotary[..., 1::2], rotary[..., ::2]), dim=-1).flatten(-2)
    return torch.cat((kept, rotary * cos[:, 0].float() + swapped * sin[:, 0].float()), dim=-1)


def hadamard_int8(x: Tensor, hadamard: Tensor) -> tuple[Tensor, Tensor]:
    transformed = x.float() @ hadamard.float() / len(hadamard) ** 0.5
    scales = transformed.abs().amax(dim=-1) / 127
    return (transformed / scales[..., None]).nan_to_num().round().to(torch.int8), scales.half()


def scatter(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    kept = (slots >= 0).all(dim=1)
    indices = slots[kept].long().unbind(1)
    cache[indices] = entries[kept].to(cache.dtype).view_as(cache[indices])
