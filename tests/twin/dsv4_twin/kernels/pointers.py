"""Addresses in this process's memory. A store may not leave the tensor that it came from.

Addresses and masks are numpy arrays. Kernels make many tiny loads, for which torch is slow.
"""

import ctypes
from dataclasses import dataclass
from functools import wraps
from typing import NamedTuple

import numpy
import torch

from dsv4_twin.ops.contract import require

_NO_SUCH_BLOCK = 1 << 22
# numpy has no bf16, so values are moved as integers of the same size.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _without_torch_modes(function):
    """A torch function mode adds a Python call to each op, and none is needed here."""

    @wraps(function)
    def call(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


class PointerType(NamedTuple):
    element_ty: torch.dtype


@dataclass(frozen=True)
class Pointer:
    addresses: numpy.ndarray
    dtype: PointerType
    # An address that a kernel has read from a table has no known bounds.
    storage: range = range(1, 2**63 - 1)

    @classmethod
    def into(cls, tensor):
        storage = tensor.untyped_storage()
        extent = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        # torch cannot index the unsigned type, in which tables of addresses are kept.
        dtype = torch.int64 if tensor.dtype == torch.uint64 else tensor.dtype
        return cls(numpy.int64(tensor.data_ptr()), PointerType(dtype), extent)

    @classmethod
    def at(cls, addresses, dtype):
        return cls(_array(addresses, numpy.int64), dtype)

    @property
    def type(self):
        return self.dtype

    def is_inside(self):
        return (self.addresses >= self.storage.start) & (self.addresses < self.storage.stop)

    @_without_torch_modes
    def __add__(self, elements):
        step = _array(elements, numpy.int64) * self.dtype.element_ty.itemsize
        return Pointer(self.addresses + step, self.dtype, self.storage)

    __radd__ = __add__

    def __sub__(self, elements):
        return self + -elements

    def __getitem__(self, axes):
        return Pointer(self.addresses[axes], self.dtype, self.storage)

    def to(self, dtype):
        if isinstance(dtype, PointerType):
            return Pointer(self.addresses, dtype, self.storage)
        return torch.tensor(self.addresses)


@_without_torch_modes
def load(pointer, mask=None, other=None, **hints):
    """Upstream reads past some tables and ignores the result, so that gives junk and no error."""
    dtype, is_wanted = pointer.dtype.element_ty, _mask(mask)
    memory, indices, is_read = _reach(pointer, is_wanted & pointer.is_inside())
    bits = numpy.zeros(is_read.shape, memory.dtype)
    if other is not None:
        bits[...] = _bits(other, dtype)
    bits[is_read] = memory[indices]
    if (is_stray := is_wanted & ~is_read).any():
        bits[is_stray] = _bits(torch.nan if dtype.is_floating_point else _NO_SUCH_BLOCK, dtype)
    return torch.from_numpy(bits).view(dtype)


@_without_torch_modes
def store(pointer, value, mask=None, **hints):
    memory, indices, mask = _reach(pointer, _mask(mask))
    memory[indices] = _unmasked(_bits(value, pointer.dtype.element_ty), mask)


@_without_torch_modes
def atomic_add(pointer, value, mask=None, **hints):
    dtype = pointer.dtype.element_ty
    memory, indices, mask = _reach(pointer, _mask(mask))
    sums, values = map(torch.from_numpy, (memory, _unmasked(_bits(value, dtype), mask)))
    sums.view(dtype).index_add_(0, torch.from_numpy(indices), values.view(dtype))


@_without_torch_modes
def atomic_or(pointer, value, mask=None, **hints):
    memory, indices, mask = _reach(pointer, _mask(mask))
    numpy.bitwise_or.at(memory, indices, _unmasked(_bits(value, pointer.dtype.element_ty), mask))


def _array(value, dtype):
    return numpy.array(value.numpy() if torch.is_tensor(value) else value, dtype)


def _mask(mask):
    return numpy.True_ if mask is None else _array(mask, bool)


def _bits(value, dtype):
    return torch.as_tensor(value).to(dtype).view(_BITS[dtype.itemsize]).numpy()


def _unmasked(values, mask):
    return (values if values.shape == mask.shape else numpy.broadcast_to(values, mask.shape))[mask]


def _reach(pointer, mask):
    """The span of memory that the unmasked addresses lie in, and their places in it."""
    size, addresses = pointer.dtype.element_ty.itemsize, pointer.addresses
    if addresses.shape != mask.shape:
        addresses, mask = numpy.broadcast_arrays(addresses, mask)
    addresses = addresses[mask]
    if not len(addresses):
        return numpy.zeros(0, f"i{size}"), addresses, mask
    first, last = int(addresses.min()), int(addresses.max())
    require(first in pointer.storage and last in pointer.storage, "addresses inside its tensor")
    span = (ctypes.c_char * (last - first + size)).from_address(first)
    return numpy.frombuffer(span, f"i{size}"), (addresses - first) // size, mask
