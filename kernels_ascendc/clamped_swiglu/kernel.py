import triton
import triton.language as tl
from torch import Tensor

from dsv4_patch.kernels.launch import launch

SCHEMA = "(Tensor gate_and_up, float limit) -> Tensor"
ROWS_PER_TILE = 8


@triton.jit
def clamped_swiglu(
    gate_and_up: tl.tensor,
    output: tl.tensor,
    limit: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    across = tl.cdiv(width, 256)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, TILE) * across, tl.num_programs(0)):
        rows = (tile // across * TILE + tl.arange(0, TILE))[:, None]
        columns = (tile % across * 256 + tl.arange(0, 256))[None, :]
        inside = (rows < tokens) & (columns < width)
        gates = gate_and_up + rows * 2 * width + columns
        gate = tl.load(gates, mask=inside).to(tl.float32)
        up = tl.load(gates + width, mask=inside).to(tl.float32)
        # By default these ignore NaN, which takes twice as many instructions.
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)
        tl.store(output + rows * width + columns, gate * tl.sigmoid(gate) * up, mask=inside)


def run(gate_and_up: Tensor, limit: float) -> Tensor:
    tokens, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    output = gate_and_up.new_empty(tokens, width)
    tiles = -(-tokens // ROWS_PER_TILE) * -(-width // 256)
    launch(clamped_swiglu, tiles, gate_and_up, output, limit, tokens, width, TILE=ROWS_PER_TILE)
    return output
