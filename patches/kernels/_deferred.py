"""A stand-in for a tensor, which lets a chain of upstream's ops be fused without rewriting the
long methods that they are in. Each op that it is passed to is handed to a function of ours.
"""

from collections.abc import Callable
from typing import Any

# It gets the op, then the op's arguments with each stand-in's tensor in its place.
Handler = Callable[..., Any]


class Deferred:
    def __init__(self, tensor: Any, handle: Handler) -> None:
        """The tensor need have only the right shape."""
        self._tensor, self._handle = tensor, handle
        self.shape, self.ndim = tensor.shape, tensor.ndim

    def view(self, *shape: int) -> "Deferred":
        return Deferred(self._tensor.view(*shape), self._handle)

    def unsqueeze(self, axis: int) -> "Deferred":
        return Deferred(self._tensor.unsqueeze(axis), self._handle)

    def size(self, axis: int) -> int:
        return int(self.shape[axis])

    def to(self, dtype: Any) -> "Deferred":
        return self

    def __neg__(self) -> "Deferred":
        return self

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handle = next(each._handle for each in args if isinstance(each, cls))
        tensors = (each._tensor if isinstance(each, cls) else each for each in args)
        return handle(op, *tensors, **kwargs or {})


def is_called(op: Any, name: str) -> bool:
    return name in op.__name__


def expect(op: Any, name: str) -> None:
    if not is_called(op, name):
        raise NotImplementedError(f"dsv4-patch: fused-kernels expected {name}, not {op.__name__}")
