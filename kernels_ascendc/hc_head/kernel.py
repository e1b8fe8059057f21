import triton
import triton.language as tl
from torch import Tensor

from dsv4_patch.kernels.launch import launch
from dsv4_patch.kernels.parts import inverse_rms, merged, projected

SCHEMA = (
    "(Tensor streams, Tensor weights, Tensor scale, Tensor base, float epsilon, float floor) "
    "-> Tensor"
)


@triton.jit
def hc_head(
    streams: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    floor: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
) -> None:
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        row = streams + token * 4 * HIDDEN
        mixes = projected(row, weights, 4, 4 * HIDDEN) * inverse_rms(row, epsilon, 4 * HIDDEN)
        gates = tl.sigmoid(mixes * tl.load(scale) + tl.load(base + tl.arange(0, 4))) + floor
        for start in range(0, HIDDEN, 512):
            address = output + token * HIDDEN + start + tl.arange(0, 512)
            tl.store(address, merged(row + start, gates, HIDDEN))


def run(
    streams: Tensor, weights: Tensor, scale: Tensor, base: Tensor, epsilon: float, floor: float
) -> Tensor:
    tokens, _, hidden = streams.shape
    output = streams.new_empty(tokens, hidden)
    arguments = (streams, weights, scale, base, output, epsilon, floor, tokens)
    launch(hc_head, tokens, *arguments, HIDDEN=hidden)
    return output
