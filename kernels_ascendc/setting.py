"""The shapes and dtypes that a server gives the kernels, and random arguments that have them."""

from typing import NamedTuple

import torch
from torch import Tensor

HEAD_WIDTH = 512
ROTARY_WIDTH = 64
INDEXER_WIDTH = 128
INDEXER_HEADS = 64
STREAMS = 4
EPSILON = 1e-6
_BLOCK_SIZE = 32


class Setting(NamedTuple):
    hidden: int
    # These two are per tensor-parallel rank.
    heads: int
    expert_width: int
    # In a paged cache, a slot is a block and an offset, and there may be gaps between blocks.
    # Releases that have one also keep RoPE's cosines and sines in fp32.
    is_paged: bool
    dtype: torch.dtype = torch.bfloat16


FLASH = Setting(hidden=4096, heads=64, expert_width=2048, is_paged=False)
PRO = Setting(hidden=7168, heads=128, expert_width=3072, is_paged=True)
PUBLISHED = (FLASH, FLASH._replace(is_paged=True), PRO)


class Examples:
    """Makes random arguments. It has its own generator, so the server's random state is kept."""

    def __init__(self, setting: Setting, tokens: int, device: torch.device | str) -> None:
        self.setting, self.tokens, self._device = setting, tokens, device
        self._generator = torch.Generator().manual_seed(tokens)

    def normal(
        self, *shape: int, scale: float = 1, mean: float = 0, dtype: torch.dtype | None = None
    ) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device="cpu") * scale + mean
        return values.to(dtype or self.setting.dtype).to(self._device)

    def angles(self) -> tuple[Tensor, Tensor]:
        shape = (self.tokens, 1, 1, ROTARY_WIDTH // 2)
        angles = torch.rand(shape, generator=self._generator, device="cpu") * 7
        dtype = torch.float32 if self.setting.is_paged else self.setting.dtype
        cos, sin = (
            each.repeat_interleave(2, -1).to(dtype) for each in (angles.cos(), angles.sin())
        )
        return cos.to(self._device), sin.to(self._device)

    def slots(self) -> Tensor:
        """Returns a random slot for each token, except that every third token is padding."""
        slots = torch.randperm(self._blocks * _BLOCK_SIZE, generator=self._generator, device="cpu")
        slots = slots[: self.tokens].int()
        slots[2::3] = -1
        if self.setting.is_paged:
            return torch.stack((slots // _BLOCK_SIZE, slots % _BLOCK_SIZE), dim=1).to(self._device)
        return slots[:, None].to(self._device)

    def cache(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a KV cache, in the shape that upstream passes to its scatter op."""
        gap = 1 if self.setting.is_paged else 0
        shape = (self._blocks, _BLOCK_SIZE + gap, 1, width)
        cache = self.normal(*shape, scale=9, dtype=dtype)
        return cache[:, :_BLOCK_SIZE] if self.setting.is_paged else cache.view(-1, width)

    def hadamard(self) -> Tensor:
        matrix = torch.ones(1, 1, device="cpu")
        while len(matrix) < INDEXER_WIDTH:
            matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
        return matrix.to(self.setting.dtype).to(self._device)

    @property
    def _blocks(self) -> int:
        return self.tokens // _BLOCK_SIZE + 2
