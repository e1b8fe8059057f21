import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv4_patch.kernels.launch import launch
from dsv4_patch.kernels.parts import quantised, with_rope

SCHEMA = "(Tensor q, Tensor cos, Tensor sin, Tensor hadamard) -> (Tensor, Tensor)"
HEADS_PER_TILE = 16


@triton.jit
def indexer_query(
    q: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    hadamard: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tiles: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    half, channels = tl.arange(0, 64), tl.arange(0, 128)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, heads = tile // (64 // TILE), tile * TILE + tl.arange(0, TILE)
        rows = q + heads[:, None] * 128 + half[None, :]
        tail = with_rope(tl.load(rows + 64), cos + token * 64, sin + token * 64, 1.0)
        upper = hadamard + half[:, None] * 128 + channels
        transformed = tl.dot(tl.load(rows), tl.load(upper))
        transformed = tl.dot(tail.to(q.dtype.element_ty), tl.load(upper + 64 * 128), transformed)
        head_values, head_scales = quantised(transformed * 128**-0.5)
        tl.store(values + heads[:, None] * 128 + channels, head_values)
        tl.store(scales + heads, head_scales)


def run(q: Tensor, cos: Tensor, sin: Tensor, hadamard: Tensor) -> tuple[Tensor, Tensor]:
    values = q.new_empty(q.shape, dtype=torch.int8)
    scales = q.new_empty(q.shape[:2], dtype=torch.float16)
    tiles = scales.numel() // HEADS_PER_TILE
    arguments = (q, cos, sin, hadamard, values, scales, tiles)
    launch(indexer_query, tiles, *arguments, cores="num_aicore", TILE=HEADS_PER_TILE)
    return values, scales
