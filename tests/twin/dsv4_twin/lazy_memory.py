"""Memory for KV caches that costs nothing until it is written.

A test uses a few blocks of a cache of up to a gigabyte. Filling all of it would take seconds.
"""

import ctypes
import math
import mmap
import os
from functools import cache
from tempfile import TemporaryFile
from weakref import WeakValueDictionary

import torch
from torch.overrides import TorchFunctionMode

_FEWEST_ELEMENTS = 1 << 18
_NAN_FILE_BYTES = 4 << 20
_MAP_FIXED = 0x10
# By address, the mappings that hold only fp32 values.
_float_mappings = WeakValueDictionary()


class LazyAllocations(TorchFunctionMode):
    """Makes large results of `torch.zeros` and of a plain `torch.empty` lazy."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.zeros, torch.empty) and args:
            result = func(*args, **kwargs | {"device": "meta", "pin_memory": False})
            if result.numel() >= _FEWEST_ELEMENTS and func is torch.zeros:
                return zeros(result.shape, result.dtype)
            if result.numel() >= _FEWEST_ELEMENTS and result.dtype == torch.float32:
                return fill_with_nan(zeros(result.shape, result.dtype))
        return func(*args, **kwargs)


def zeros(shape, dtype):
    mapping = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(mapping, dtype=dtype).view(shape)
    if dtype == torch.float32:
        _float_mappings[tensor.data_ptr()] = mapping
    return tensor


def fill_with_nan(tensor):
    """Fills a tensor. If it is a view of fp32 `zeros`, all of that memory is filled."""
    start = tensor.untyped_storage().data_ptr()
    if start not in _float_mappings:
        return tensor.fill_(torch.nan)
    end = start + len(_float_mappings[start])
    for address in range(start, end, _NAN_FILE_BYTES):
        _map_nan(address, min(_NAN_FILE_BYTES, end - address))
    return tensor


def _map_nan(address, size):
    """Replaces pages with copy-on-write pages of a file of NaN."""
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    place = ctypes.c_void_p(address), ctypes.c_size_t(size)
    assert call(*place, access, flags, _nan_file(), ctypes.c_long(0)) == address


@cache
def _nan_file():
    with TemporaryFile() as file:
        file.write(bytes(ctypes.c_float(math.nan)) * (_NAN_FILE_BYTES // 4))
        return os.dup(file.fileno())
