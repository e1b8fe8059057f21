import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv4_patch.kernels.launch import launch
from dsv4_patch.kernels.parts import inverse_rms, merged, projected

SCHEMA = (
    "(Tensor streams, Tensor weights, Tensor scales, Tensor base, Tensor norm, int rounds, "
    "float epsilon, float floor) -> (Tensor, Tensor, Tensor)"
)


@triton.jit
def _sinkhorn(mixes: tl.tensor, rounds: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Applies softmax to each row, and then `rounds` of Sinkhorn normalisation."""
    mixing = tl.exp(mixes - tl.max(mixes, axis=1)[:, None])
    mixing = mixing / tl.sum(mixing, axis=1)[:, None] + floor
    mixing = mixing / (tl.sum(mixing, axis=0)[None, :] + floor)
    for _ in range(1, rounds):
        mixing = mixing / (tl.sum(mixing, axis=1)[:, None] + floor)
        mixing = mixing / (tl.sum(mixing, axis=0)[None, :] + floor)
    return mixing


@triton.jit
def hc_pre_norm(
    streams: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    base: tl.tensor,
    norm: tl.tensor,
    output: tl.tensor,
    post: tl.tensor,
    mixing: tl.tensor,
    rounds: tl.tensor,
    epsilon: tl.tensor,
    floor: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 4 * HIDDEN
    four, channels = tl.arange(0, 4), tl.arange(0, 512)
    square = four[:, None] * 4 + four[None, :]
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        row = streams + token * WIDTH
        inverse = inverse_rms(row, epsilon, WIDTH)

        mixes = projected(row, weights + 4 * WIDTH, 4, WIDTH) * (inverse * tl.load(scales + 1))
        tl.store(post + token * 4 + four, 2 * tl.sigmoid(mixes + tl.load(base + 4 + four)))

        pairs = projected(row, weights + 8 * WIDTH, 16, WIDTH) * (inverse * tl.load(scales + 2))
        pairs = tl.reshape(pairs, (4, 4)) + tl.load(base + 8 + square)
        tl.store(mixing + token * 16 + square, _sinkhorn(pairs, rounds, floor))

        mixes = projected(row, weights, 4, WIDTH) * (inverse * tl.load(scales))
        gates = tl.sigmoid(mixes + tl.load(base + four)) + floor
        # A merged row does not fit on the chip. So merge twice: for its RMS, and to store it.
        squares = tl.zeros((512,), tl.float32)
        for start in range(0, HIDDEN, 512):
            part = merged(row + start, gates, HIDDEN)
            squares += part * part
        scale = tl.rsqrt(tl.sum(squares, axis=0) / HIDDEN + epsilon)
        for start in range(0, HIDDEN, 512):
            factors = tl.load(norm + start + channels).to(tl.float32) * scale
            address = output + token * HIDDEN + start + channels
            tl.store(address, merged(row + start, gates, HIDDEN) * factors)


def run(
    streams: Tensor,
    weights: Tensor,
    scales: Tensor,
    base: Tensor,
    norm: Tensor,
    rounds: int,
    epsilon: float,
    floor: float,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, count, hidden = streams.shape
    outputs = (
        streams.new_empty(tokens, hidden),
        streams.new_empty(tokens, count, dtype=torch.float32),
        streams.new_empty(tokens, count, count, dtype=torch.float32),
    )
    arguments = (streams, weights, scales, base, norm, *outputs, rounds, epsilon, floor, tokens)
    launch(hc_pre_norm, tokens, *arguments, HIDDEN=hidden)
    return outputs
