"""The NPU's random generator, whose state is a seed and an offset that each draw advances."""

import torch

_CpuGenerator = torch.Generator
# What vllm takes one draw to use.
_DRAW = 4


class _AnyGenerator(type(_CpuGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _CpuGenerator)


class Generator(_CpuGenerator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._offset = 0

    def manual_seed(self, seed):
        self._offset = 0
        return super().manual_seed(seed)

    def get_offset(self):
        return self._offset

    def set_offset(self, offset):
        if offset < 0:
            raise OverflowError("a generator's offset is unsigned")
        self._offset = offset

    def draw(self):
        """A CPU generator for one op."""
        self._offset += _DRAW
        return _CpuGenerator().manual_seed(hash((self.initial_seed(), self._offset)))
