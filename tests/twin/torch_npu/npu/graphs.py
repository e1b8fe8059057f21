"""A graph is the list of ops that ran during its capture, and the very tensors that they ran on.

Replaying it runs no Python of the model's. That is all that the twin knows of ACL graphs.
"""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dsv4_twin import ledger
from dsv4_twin.counting import HOST_NAMESPACES, is_only_a_view
from dsv4_twin.host_values import HostValues

_READS_ON_THE_HOST = ("aten::item", "aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
_capturing, _updates = [], []


class NPUGraph:
    def __init__(self):
        self.launches = []

    def replay(self):
        ledger.count("graph replays", 1)
        ledger.count("graph launches", len(self.launches))
        _go_on(iter(self.launches))


def _go_on(launches):
    """Replays ops up to the end, or up to an event that the host has not yet recorded."""
    for launch in launches:
        if isinstance(launch, ExternalEvent):
            if not launch.lets_through(launches):
                return
            continue
        op, args, kwargs, outputs = launch
        for output, result in zip(outputs, tree_leaves(_run(op, args, kwargs)), strict=True):
            if torch.is_tensor(output) and output.data_ptr() != result.data_ptr():
                output.copy_(result)


def _run(op, args, kwargs):
    """Runs an op to its end, as the Python that waits for a collective is not replayed."""
    result = op(*args, **kwargs)
    if op.namespace != "c10d":
        return result
    # gloo copies some results in each wait, and a graph must not capture that copy.
    return tree_map_only(torch.ScriptObject, _finished, result)


def _finished(work):
    torch.distributed.Work.unbox(work).wait()
    done = torch.futures.Future()
    done.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(done).boxed()


class ExternalEvent:
    """A replay waits here while the host gives the next op its arguments for this step."""

    _is_recorded, _waiting = False, None

    def wait(self, stream):
        _capturing[-1].append(self)

    def reset(self, stream):
        """`lets_through` does so."""

    def record(self, stream=None):
        waiting, self._waiting = self._waiting, None
        self._is_recorded = waiting is None
        _go_on(waiting or ())

    def lets_through(self, launches):
        was_recorded, self._is_recorded = self._is_recorded, False
        self._waiting = None if was_recorded else launches
        return was_recorded


def graph_task_group_begin(stream):
    """A group is one op, as vllm-ascend uses them."""


def graph_task_group_end(stream):
    return _capturing[-1], len(_capturing[-1]) - 1


def graph_task_update_begin(stream, handle):
    _updates.append(_Update(*handle).__enter__())


def graph_task_update_end(stream):
    _updates.pop().__exit__(None, None, None)


class _Update(TorchDispatchMode):
    """The op is not run, but takes the captured one's place."""

    def __init__(self, launches, index):
        super().__init__()
        self._launches, self._index = launches, index

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        captured, *_, outputs = self._launches[self._index]
        if op is not captured:
            raise RuntimeError(f"{op} cannot take the place of {captured}")
        self._launches[self._index] = op, args, kwargs or {}, outputs


class graph(TorchDispatchMode):
    def __init__(self, captured, pool=None, stream=None):
        super().__init__()
        self._launches = captured.launches
        self._on_the_host = HostValues()
        _capturing[:] = [captured.launches]
        _look_inside_compiled_ops()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace in HOST_NAMESPACES:
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if self._on_the_host.are_all((args, kwargs)):
            self._on_the_host.add(result := op(*args, **kwargs))
            return result
        if op.name() in _READS_ON_THE_HOST:
            raise RuntimeError(f"{op.name()} waits for the device, which a graph cannot")
        # Aliases, as the caller may later point these tensors at other memory.
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        result = _run(op, args, kwargs)
        outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, tree_leaves(result))
        if not is_only_a_view(op, args, outputs):
            self._launches.append((op, *inputs, outputs))
        return result


@cache
def _look_inside_compiled_ops():
    """torch.compile puts this wrapper around each op that writes to an argument."""
    from torch._higher_order_ops import auto_functionalize as wrappers

    @wrappers.auto_functionalized_v2.py_impl(graph)
    def unwrap(capture, *args, **kwargs):
        with capture:
            return wrappers.auto_functionalized_v2_dense(*args, **kwargs)
