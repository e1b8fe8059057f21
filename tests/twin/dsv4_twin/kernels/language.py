"""The parts of `triton` and `triton.language` that V4's kernels use."""

from functools import update_wrapper
from inspect import signature
from itertools import product
from random import Random
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from dsv4_twin.kernels import pointers
from dsv4_twin.kernels.pointers import Pointer, PointerType

_launch = {}
_AUGMENTED = {f"{name}_": getattr(torch, name) for name in ("add", "sub", "mul", "div")}
_AUGMENTED |= {f"__i{name}__": getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")}


class _Constant(int):
    value = property(int)


def constexpr(value):
    return _Constant(value) if type(value) is int else value


class Kernel:
    def __init__(self, function):
        update_wrapper(self, function)
        self.fn = function
        self.heuristics = {}

    def choosing(self, heuristics):
        self.heuristics |= heuristics
        return self

    def __call__(self, *args, **kwargs):
        return self.fn(*args, **kwargs)

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self._run(grid, args, kwargs)

    def _run(self, grid, args, kwargs):
        parameters = signature(self.fn).parameters
        # The other keywords are for the compiler.
        given = dict(zip(parameters, args, strict=False))
        given |= {name: value for name, value in kwargs.items() if name in parameters}
        given |= {name: choose(given) for name, choose in self.heuristics.items()}
        _launch["grid"] = grid = grid(given) if callable(grid) else grid
        given = {name: _as_argument(value, parameters[name]) for name, value in given.items()}
        with _TritonCasts():
            for _launch["program"] in product(*map(range, grid)):
                self.fn(**given)


def _as_argument(value, parameter):
    if torch.is_tensor(value):
        return Pointer.into(value)
    is_scalar = type(value) in (int, float) and "constexpr" not in str(parameter.annotation)
    return torch.tensor(value) if is_scalar else value


class _TritonCasts(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in _AUGMENTED:
            # In a kernel, `x += y` makes a new value.
            func = _AUGMENTED[func.__name__]
        elif func is torch.Tensor.to and isinstance(args[1], PointerType):
            func = _cast
        return func(*args, **(kwargs or {}))


def _cast(value, dtype, **_):
    if isinstance(dtype, PointerType) and not isinstance(value, Pointer):
        return Pointer.at(value, dtype)
    return (value if isinstance(value, Pointer) else torch.as_tensor(value)).to(dtype)


def _on_tensors(function):
    return lambda *values, **hints: function(*map(torch.as_tensor, values))


def _reduction(function, with_indices=None):
    def reduce(values, axis=None, keep_dims=False, return_indices=False):
        if return_indices:
            return with_indices(values, dim=axis)
        return function(values, dim=axis, keepdim=keep_dims)

    return reduce


def _random_bits(seed, offsets):
    """Random bits that depend only on the seed and the offset, like Philox's."""
    seeds, offsets = torch.broadcast_tensors(torch.as_tensor(seed), torch.as_tensor(offsets))
    pairs = zip(seeds.flatten().tolist(), offsets.flatten().tolist(), strict=True)
    return torch.tensor([Random(str(pair)).getrandbits(31) for pair in pairs]).view(offsets.shape)


_TYPES = ("int8", "int16", "int32", "int64", "uint8")
_TYPES += ("float16", "bfloat16", "float32", "float64")
_ELEMENTWISE = ("abs", "exp", "log", "sqrt", "rsqrt", "sigmoid", "minimum", "maximum")
LANGUAGE = {
    **{name: getattr(torch, name) for name in _TYPES},
    **{name: _on_tensors(getattr(torch, name)) for name in _ELEMENTWISE},
    **{name: getattr(pointers, name) for name in ("load", "store", "atomic_add", "atomic_or")},
    **dict.fromkeys(("range", "static_range"), lambda *bounds, **hints: range(*bounds)),
    **dict.fromkeys(("multiple_of", "max_contiguous"), lambda value, hint: value),
    **dict.fromkeys(("debug_barrier", "static_assert", "assume"), lambda *_: None),
    "int1": torch.bool,
    # torch has no arithmetic for these. Only vllm's noise would overflow them, and vllm-ascend
    # replaces that kernel.
    **dict.fromkeys(("uint32", "uint64"), torch.int64),
    "constexpr": constexpr,
    "pointer_type": PointerType,
    "cast": _cast,
    "program_id": lambda axis: torch.tensor((*_launch["program"], 0, 0)[axis]),
    "num_programs": lambda axis: torch.tensor((*_launch["grid"], 1, 1)[axis]),
    "arange": torch.arange,
    "zeros": lambda shape, dtype: torch.zeros(tuple(shape), dtype=dtype),
    "full": lambda shape, value, dtype: torch.full(tuple(shape), value, dtype=dtype),
    "where": _on_tensors(lambda condition, x, y: torch.where(condition.bool(), x, y)),
    "cdiv": lambda x, y: (x + y - 1) // y,
    "gather": lambda values, indices, axis: values.gather(axis, indices.long()),
    "cumsum": lambda values, axis=0: values.cumsum(axis),
    "PropagateNan": SimpleNamespace(ALL=None),
    "reshape": lambda values, *shape: values.reshape(*shape),
    "randint": _random_bits,
    "rand": lambda seed, offsets: (_random_bits(seed, offsets) >> 7) / 2**24,
    "get_element": lambda values, indices: values[indices],
    "sum": _reduction(torch.sum),
    "max": _reduction(torch.amax, torch.max),
    "min": _reduction(torch.amin, torch.min),
    "argmax": _reduction(torch.argmax),
}
TRITON = {
    "jit": lambda function=None, **options: Kernel(function) if function else Kernel,
    "heuristics": lambda values: lambda kernel: kernel.choosing(values),
    "cdiv": LANGUAGE["cdiv"],
    "next_power_of_2": lambda n: 1 << max(0, n - 1).bit_length(),
}
