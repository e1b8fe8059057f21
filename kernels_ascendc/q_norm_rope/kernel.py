import triton
import triton.language as tl
from torch import Tensor

from dsv4_patch.kernels.launch import launch
from dsv4_patch.kernels.parts import with_rope

SCHEMA = "(Tensor(a!) q, Tensor cos, Tensor sin, float epsilon) -> ()"
HEADS_PER_TILE = 8


@triton.jit
def q_norm_rope(
    q: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(heads, TILE)
    for tile in range(tl.program_id(0), tokens * tiles, tl.num_programs(0)):
        token = tile // tiles
        head = (tile % tiles * TILE + tl.arange(0, TILE))[:, None]
        rows = q + token.to(tl.int64) * heads * 512 + head * 512
        channels, rotary = tl.arange(0, 512)[None, :], 448 + tl.arange(0, 64)[None, :]
        x = tl.load(rows + channels, mask=head < heads).to(tl.float32)
        tail = tl.load(rows + rotary, mask=head < heads)
        scale = tl.rsqrt(tl.sum(x * x, axis=1) / 512 + epsilon)[:, None]
        tl.store(rows + channels, x * scale, mask=(head < heads) & (channels < 448))
        tail = with_rope(tail, cos + token * 64, sin + token * 64, scale)
        tl.store(rows + rotary, tail, mask=head < heads)


def run(q: Tensor, cos: Tensor, sin: Tensor, epsilon: float) -> None:
    tokens, heads, _ = q.shape
    tiles = tokens * -(-heads // HEADS_PER_TILE)
    launch(q_norm_rope, tiles, q, cos, sin, epsilon, tokens, heads, TILE=HEADS_PER_TILE)
