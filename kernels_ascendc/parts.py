"""Pieces of Triton that several kernels inline."""

import triton
import triton.language as tl


@triton.jit
def _halves(x: tl.tensor) -> tl.tensor:
    return tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], 32, 2)))


@triton.jit
def rotated(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, scale: tl.tensor, BACK: tl.constexpr = False
) -> tl.tensor:
    """`x` is rows of 32 pairs. `cos` and `sin` point to a token's angles, each given twice.

    Scaling the joined rows would make the compiler keep them as pairs, each padded to 32 bytes.
    """
    even, odd = _halves(x)
    cosines, _ = _halves(tl.load(cos + tl.arange(0, 64)[None, :]))
    sines, _ = _halves(tl.load(sin + tl.arange(0, 64)[None, :]))
    if BACK:
        sines = -sines
    even, odd = even * scale, odd * scale
    return tl.reshape(tl.join(even * cosines - odd * sines, odd * cosines + even * sines), x.shape)


@triton.jit
def slot_of(slots: tl.tensor, token: tl.tensor, PAGED: tl.constexpr) -> tl.tensor:
    """A block, which is negative for padding, and a row. A flat slot is a block of one row."""
    if PAGED:
        block, row = tl.load(slots + 2 * token), tl.load(slots + 2 * token + 1)
    else:
        block, row = tl.load(slots + token), token * 0
    return block.to(tl.int64), row


@triton.jit
def as_int8(x: tl.tensor) -> tl.tensor:
    """Each row's codes, and its scale."""
    scales = tl.max(tl.abs(x), axis=1) / 127
    codes = tl.floor(x / (scales + 1e-30)[:, None] + 0.5)
    return codes.to(tl.int8), scales.to(tl.float16)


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
    """A row's product with each of a few rows of weights."""
    COLUMNS: tl.constexpr = 2048 // ROWS
    columns = tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        tile = tl.load(weights + tl.arange(0, ROWS)[:, None] * WIDTH + start + columns)
        sums += tile * tl.load(row + start + columns).to(tl.float32)
    return tl.sum(sums, axis=1)


@triton.jit
def merged(streams: tl.tensor, gates: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """The weighted sum of 512 channels of the four streams."""
    tile = tl.load(streams + tl.arange(0, 4)[:, None] * HIDDEN + tl.arange(0, 512)[None, :])
    return tl.sum(tile.to(tl.float32) * gates[:, None], axis=0)
