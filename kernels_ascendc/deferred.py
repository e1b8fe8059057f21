"""A placeholder for a tensor whose value is not computed yet.

It lets us fuse a chain of upstream's ops without rewriting the long method that calls them. The
chain's first op returns a `Deferred`. When upstream passes that to a later op, torch calls our
handler in place of the op, and the handler can launch one kernel for the whole chain.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor


class TorchOp(Protocol):
    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


# A handler is given the op, and then the op's arguments, with each `Deferred` as its tensor.
Handler = Callable[..., Any]


class Deferred:
    """Has only the tensor methods that upstream calls between two ops of a fused chain."""

    def __init__(self, tensor: Tensor, handle: Handler) -> None:
        """Only the shape of `tensor` has to be right."""
        self._tensor, self._handle = tensor, handle
        self.shape, self.ndim = tensor.shape, tensor.ndim

    def view(self, *shape: int) -> "Deferred":
        return Deferred(self._tensor.view(*shape), self._handle)

    def unsqueeze(self, axis: int) -> "Deferred":
        return Deferred(self._tensor.unsqueeze(axis), self._handle)

    def size(self, axis: int) -> int:
        return int(self.shape[axis])

    def to(self, dtype: torch.dtype) -> "Deferred":
        """Does nothing, because the indexer's kernel already writes its scales as fp16."""
        return self

    def __neg__(self) -> "Deferred":
        """Does nothing, because `output_unrope` negates the sines itself."""
        return self

    @classmethod
    def __torch_function__(
        cls, op: TorchOp, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        handle = next(each._handle for each in args if isinstance(each, cls))
        tensors = (each._tensor if isinstance(each, cls) else each for each in args)
        return handle(op, *tensors, **kwargs or {})


def name_contains(op: TorchOp, name: str) -> bool:
    """Releases add prefixes and suffixes to an op's name, such as `npu_` and `_v2`."""
    return name in op.__name__


def expect(op: TorchOp, name: str) -> None:
    """Raises if upstream has called another op than the chain's next one."""
    if not name_contains(op, name):
        raise NotImplementedError(f"dsv4-patch: fused-kernels expected {name}, not {op.__name__}")
