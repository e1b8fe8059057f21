"""Loads and launches those libraries. A launch is an op, so that graphs and the ledger see it."""

import ctypes
from tempfile import NamedTemporaryFile

import torch
from triton.backends.compiler import GPUTarget

from dsv4_twin import ledger
from dsv4_twin.faults import faulty_kernel

TARGET = GPUTarget("npu", "Ascend910B3", 0)
_functions = []
# It converts to and from fp16.
ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)


def _launch(name, function, programs, tensors, integers, floats):
    """Each tensor is a memref, after two of scratch. Then come the grid and the program's place."""
    addresses = [0, 0, *(tensor.data_ptr() for tensor in tensors)]
    memrefs = [ctypes.c_int64(each) for at in addresses for each in (at, at, 0, 1 << 40, 1)]
    # Integers and floats are passed in different registers, so their mutual order is free.
    scalars = [*map(ctypes.c_int32, integers), *map(ctypes.c_float, floats)]
    for program in range(name == faulty_kernel("WRONG"), programs):
        _functions[function](*memrefs, *scalars, programs, 1, 1, program, 0, 0)
    ledger.launched(name, tensors)


_library = torch.library.Library("dsv4_twin", "FRAGMENT")
_library.define(
    "launch(str name, int function, int programs, Tensor[] tensors, int[] integers, "
    "float[] floats) -> ()"
)
_library.impl("launch", _launch, "CPU")


class _Launcher:
    def __init__(self, source, metadata):
        self._name = metadata.kernel_name

    def __call__(self, x, y, z, stream, function, packed, metadata, enter, leave, *arguments):
        assert y == z == 1
        kinds = ([each for each in arguments if isinstance(each, kind)] for kind in _KINDS)
        torch.ops.dsv4_twin.launch(self._name, function, x, *kinds)


_KINDS = (torch.Tensor, int, float)


class Driver:
    launcher_cls = _Launcher

    def __init__(self):
        self.utils = self

    def get_current_target(self):
        return TARGET

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        """Few enough cores that each has several tiles."""
        return {"max_shared_mem": 1, "num_aicore": 3, "num_vectorcore": 6}

    def load_binary(self, name, binary, shared, device):
        with NamedTemporaryFile(suffix=".so") as file:
            file.write(binary)
            file.flush()
            library = ctypes.CDLL(file.name)
        _functions.append(library[name.split()[0]])
        return library, len(_functions) - 1, 0, 0
