"""Addresses in this process's memory. A store may not leave the tensor that it came from."""

import ctypes
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy
import torch

from dsv4_twin.ops.contract import require

_NO_SUCH_BLOCK = 1 << 22


class PointerType(NamedTuple):
    element_ty: torch.dtype


@dataclass(frozen=True)
class Pointer:
    addresses: torch.Tensor
    dtype: PointerType
    # An address that a kernel has read from a table has no known bounds.
    storage: range = range(1, 2**63 - 1)

    @classmethod
    def into(cls, tensor):
        storage = tensor.untyped_storage()
        extent = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        # torch cannot index the unsigned type, in which tables of addresses are kept.
        dtype = torch.int64 if tensor.dtype == torch.uint64 else tensor.dtype
        return cls(torch.tensor(tensor.data_ptr()), PointerType(dtype), extent)

    @property
    def type(self):
        return self.dtype

    def is_inside(self):
        return (self.addresses >= self.storage.start) & (self.addresses < self.storage.stop)

    def __add__(self, elements):
        step = torch.as_tensor(elements).long() * self.dtype.element_ty.itemsize
        return replace(self, addresses=self.addresses + step)

    __radd__ = __add__

    def __sub__(self, elements):
        return self + -elements

    def __getitem__(self, axes):
        return replace(self, addresses=self.addresses[axes])

    def to(self, dtype):
        return replace(self, dtype=dtype) if isinstance(dtype, PointerType) else self.addresses


def load(pointer, mask=None, other=None, **hints):
    """Upstream reads past some tables and ignores the result, so that gives junk and no error."""
    is_wanted = torch.as_tensor(True if mask is None else mask).bool()
    memory, indices, is_read = _reach(pointer, is_wanted & pointer.is_inside())
    values = torch.as_tensor(0 if other is None else other).to(memory.dtype)
    values = values.expand(is_read.shape).clone()
    values[is_read] = memory[indices]
    if (is_stray := is_wanted & ~is_read).any():
        values[is_stray] = torch.nan if values.is_floating_point() else _NO_SUCH_BLOCK
    return values


def store(pointer, value, mask=None, **hints):
    memory, indices, mask = _reach(pointer, mask)
    memory[indices] = torch.as_tensor(value).to(memory.dtype).expand(mask.shape)[mask]


def atomic_add(pointer, value, mask=None, **hints):
    memory, indices, mask = _reach(pointer, mask)
    memory.index_add_(0, indices, torch.as_tensor(value).to(memory.dtype).expand(mask.shape)[mask])


def atomic_or(pointer, value, mask=None, **hints):
    memory, indices, mask = _reach(pointer, mask)
    values = torch.as_tensor(value).to(memory.dtype).expand(mask.shape)[mask]
    numpy.bitwise_or.at(memory.numpy(), indices.numpy(), values.numpy())


def _reach(pointer, mask):
    """The span of memory that the unmasked addresses lie in, and their places in it."""
    dtype = pointer.dtype.element_ty
    mask = torch.as_tensor(True if mask is None else mask).bool()
    addresses, mask = torch.broadcast_tensors(pointer.addresses, mask)
    addresses = addresses[mask]
    if not len(addresses):
        return torch.zeros(0, dtype=dtype), addresses, mask
    first, last = int(addresses.min()), int(addresses.max())
    require(first in pointer.storage and last in pointer.storage, "addresses inside its tensor")
    span = (ctypes.c_char * (last - first + dtype.itemsize)).from_address(first)
    return torch.frombuffer(span, dtype=dtype), (addresses - first) // dtype.itemsize, mask
