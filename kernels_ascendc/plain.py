"""Pieces of plain torch that several references use. All work in fp32."""

from typing import Any

import torch

from dsv4_patch.kernels.setting import ROTARY_WIDTH


def normalised(x: Any, epsilon: float) -> Any:
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    """`x` is tokens of heads. Each head's last channels turn in adjacent pairs."""
    kept, turning = x.float().split((x.shape[-1] - ROTARY_WIDTH, ROTARY_WIDTH), dim=-1)
    swapped = torch.stack((-turning[..., 1::2], turning[..., ::2]), dim=-1).flatten(-2)
    return torch.cat((kept, turning * cos[:, 0].float() + swapped * sin[:, 0].float()), dim=-1)


def spread_and_quantised(x: Any, hadamard: Any) -> tuple[Any, Any]:
    spread = x.float() @ hadamard.float() / len(hadamard) ** 0.5
    scales = spread.abs().amax(dim=-1) / 127
    return (spread / scales[..., None]).nan_to_num().round().to(torch.int8), scales.half()


def scatter(cache: Any, slots: Any, rows: Any) -> None:
    kept = (slots >= 0).all(dim=1)
    places = slots[kept].long().unbind(1)
    cache[places] = rows[kept].to(cache.dtype).view_as(cache[places])
