"""The shapes and types that a server gives the kernels, and random arguments of those."""

from typing import Any, NamedTuple

import torch

HEAD_WIDTH, ROTARY_WIDTH, INDEXER_WIDTH, INDEXER_HEADS, STREAMS = 512, 64, 128, 64, 4
EPSILON = 1e-6
_BLOCK_ROWS = 32


class Setting(NamedTuple):
    hidden: int
    # These two are one rank's share.
    heads: int
    expert_width: int
    # After 0.13.0rc3 a slot is a block and a row, blocks are strided, and the angles are fp32.
    is_paged: bool
    dtype: Any = torch.bfloat16


FLASH = Setting(hidden=4096, heads=64, expert_width=2048, is_paged=False)
PRO = Setting(hidden=7168, heads=128, expert_width=3072, is_paged=True)
PUBLISHED = (FLASH, FLASH._replace(is_paged=True), PRO)


class Examples:
    """Made on the host from a seed of its own, so the server's generators are left alone."""

    def __init__(self, setting: Setting, tokens: int, device: Any) -> None:
        self.setting, self.tokens, self._device = setting, tokens, device
        self._generator = torch.Generator().manual_seed(tokens)

    def normal(self, *shape: int, scale: float = 1, mean: float = 0, dtype: Any = None) -> Any:
        values = torch.randn(shape, generator=self._generator, device="cpu") * scale + mean
        return values.to(dtype or self.setting.dtype).to(self._device)

    def angles(self) -> tuple[Any, Any]:
        shape = (self.tokens, 1, 1, ROTARY_WIDTH // 2)
        angles = torch.rand(shape, generator=self._generator, device="cpu") * 7
        dtype = torch.float32 if self.setting.is_paged else self.setting.dtype
        cos, sin = (
            each.repeat_interleave(2, -1).to(dtype) for each in (angles.cos(), angles.sin())
        )
        return cos.to(self._device), sin.to(self._device)

    def slots(self) -> Any:
        """Every third token is padding."""
        slots = torch.randperm(self._blocks * _BLOCK_ROWS, generator=self._generator, device="cpu")
        slots = slots[: self.tokens].int()
        slots[2::3] = -1
        if self.setting.is_paged:
            return torch.stack((slots // _BLOCK_ROWS, slots % _BLOCK_ROWS), dim=1).to(self._device)
        return slots[:, None].to(self._device)

    def cache(self, width: int, dtype: Any = None) -> Any:
        """As upstream hands it to its scatter."""
        shape = (self._blocks, _BLOCK_ROWS + self.setting.is_paged, 1, width)
        cache = self.normal(*shape, scale=9, dtype=dtype)
        return cache[:, :_BLOCK_ROWS] if self.setting.is_paged else cache.view(-1, width)

    def hadamard(self) -> Any:
        matrix = torch.ones(1, 1, device="cpu")
        while len(matrix) < INDEXER_WIDTH:
            matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
        return matrix.to(self.setting.dtype).to(self._device)

    @property
    def _blocks(self) -> int:
        return self.tokens // _BLOCK_ROWS + 2
