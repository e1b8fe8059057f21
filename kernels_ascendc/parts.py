"""Triton functions that several kernels inline."""

import triton
import triton.language as tl


@triton.jit
def _even_and_odd(x: tl.tensor) -> tl.tensor:
    return tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], 32, 2)))


@triton.jit
def with_rope(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, scale: tl.tensor, INVERSE: tl.constexpr = False
) -> tl.tensor:
    """Scales `x` and applies RoPE. Each row of `x` is 32 pairs of channels.

    `cos` and `sin` point to one token's 64 values, in which each angle appears twice.
    """
    even, odd = _even_and_odd(x)
    cosines, _ = _even_and_odd(tl.load(cos + tl.arange(0, 64)[None, :]))
    sines, _ = _even_and_odd(tl.load(sin + tl.arange(0, 64)[None, :]))
    if INVERSE:
        sines = -sines
    # Scaling after the join would make the compiler pad each pair to 32 bytes.
    even, odd = even * scale, odd * scale
    return tl.reshape(tl.join(even * cosines - odd * sines, odd * cosines + even * sines), x.shape)


@triton.jit
def load_slot(slots: tl.tensor, token: tl.tensor, PAGED: tl.constexpr) -> tl.tensor:
    """Returns a token's KV cache slot as a block and an offset. Padding has a negative block.

    If the cache is not paged, each slot counts as a block of one entry.
    """
    if PAGED:
        block, offset = tl.load(slots + 2 * token), tl.load(slots + 2 * token + 1)
    else:
        block, offset = tl.load(slots + token), token * 0
    return block.to(tl.int64), offset


@triton.jit
def quantised(x: tl.tensor) -> tl.tensor:
    """Returns each row as int8 values, and one scale per row."""
    scales = tl.max(tl.abs(x), axis=1) / 127
    values = tl.floor(x / (scales + 1e-30)[:, None] + 0.5)
    return values.to(tl.int8), scales.to(tl.float16)


@triton.jit
def inverse_rms(row: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((1024,), tl.float32)
    for start in range(0, WIDTH, 1024):
        x = tl.load(row + start + tl.arange(0, 1024)).to(tl.float32)
        squares += x * x
    return tl.rsqrt(tl.sum(squares, axis=0) / WIDTH + epsilon)


@triton.jit
def projected(
    row: tl.tensor, weights: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the dot product of `row` with each of the `ROWS` rows of `weights`."""
    COLUMNS: tl.constexpr = 2048 // ROWS
    columns = tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        tile = tl.load(weights + tl.arange(0, ROWS)[:, None] * WIDTH + start + columns)
        sums += tile * tl.load(row + start + columns).to(tl.float32)
    return tl.sum(sums, axis=1)


@triton.jit
def merged(streams: tl.tensor, gates: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """Returns the weighted sum of the four residual streams, for 512 channels."""
    tile = tl.load(streams + tl.arange(0, 4)[:, None] * HIDDEN + tl.arange(0, 512)[None, :])
    return tl.sum(tile.to(tl.float32) * gates[:, None], axis=0)
