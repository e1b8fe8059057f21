import triton
import triton.language as tl
from torch import Tensor

from dsv4_patch.kernels.launch import launch
from dsv4_patch.kernels.parts import with_rope

SCHEMA = "(Tensor attended, Tensor cos, Tensor sin, Tensor(a!) output) -> ()"
HEADS_PER_TILE = 8


@triton.jit
def output_unrope(
    attended: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(heads, TILE)
    for tile in range(tl.program_id(0), tokens * tiles, tl.num_programs(0)):
        token = tile // tiles
        head = (tile % tiles * TILE + tl.arange(0, TILE))[:, None]
        rows = token.to(tl.int64) * heads * 512 + head * 512
        channels, rotary = tl.arange(0, 512)[None, :], 448 + tl.arange(0, 64)[None, :]
        kept = (head < heads) & (channels < 448)
        tl.store(
            output + rows + channels, tl.load(attended + rows + channels, mask=kept), mask=kept
        )
        tail = tl.load(attended + rows + rotary, mask=head < heads)
        tail = with_rope(tail, cos + token * 64, sin + token * 64, 1.0, INVERSE=True)
        tl.store(output + rows + rotary, tail, mask=head < heads)


def run(attended: Tensor, cos: Tensor, sin: Tensor, output: Tensor) -> None:
    tokens, heads, _ = output.shape
    tiles = tokens * -(-heads // HEADS_PER_TILE)
    launch(output_unrope, tiles, attended, cos, sin, output, tokens, heads, TILE=HEADS_PER_TILE)
