"""Counts what a device would launch: torch's own ops as well as the twin's."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These ops are Python, so a device sees only what they launch.
HOST_NAMESPACES = ("vllm", "dsv4_patch")
_ONLY_ALLOCATES = ("empty", "new_empty", "empty_like", "empty_strided")
# As in csrc/torch_binding.cpp: the inverse RMS, a cast, a matmul and Sinkhorn.
_LAUNCHES = {"npu_hc_pre": 4}


def is_only_a_view(op, args, results):
    """Some ops, such as `to` and `reshape`, give a view only when they can."""
    if torch.Tag.inplace_view in op.tags:
        return True
    return op.is_view and _storage(results[0]) == _storage(args[0])


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()


class Counting(TorchDispatchMode):
    """Counts kernel launches, and the bytes of their operands and results, except `uncounted`."""

    def __init__(self, uncounted=()):
        super().__init__()
        self.launches, self.bytes = Counter(), Counter()
        self._uncounted = set(map(_storage, uncounted))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace in HOST_NAMESPACES:
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = op(*args, **kwargs)
        name, results = op.overloadpacket.__name__, tree_leaves(result)
        if name not in _ONLY_ALLOCATES and not is_only_a_view(op, args, results):
            name = args[0] if name == "launch" else name
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, results)))
            self.launches[name] += _LAUNCHES.get(name, 1)
            self.bytes[name] += sum(t.nbytes for t in tensors if _storage(t) not in self._uncounted)
        return result
