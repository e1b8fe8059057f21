"""`torch.npu`: one A2 card."""

from types import SimpleNamespace

import torch

from dsv4_twin.device import has_a_real_worker, power_on
from torch_npu.npu import memory
from torch_npu.npu.graphs import (
    ExternalEvent,
    NPUGraph,
    graph,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)
from torch_npu.npu.streams import Event, Stream, current_stream, stream

__all__ = [
    "Event",
    "ExternalEvent",
    "NPUGraph",
    "Stream",
    "current_stream",
    "graph",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "memory",
    "stream",
]

_MEMORY = 1 << 30
_SOC_A2 = 220
_is_on = False
_in_use = 0

config = SimpleNamespace()
default_stream = current_stream


def set_device(device):
    global _is_on
    if has_a_real_worker():
        power_on()
    _is_on = True


def current_device():
    return torch.device("cpu")


def is_available():
    # Otherwise torch would try to seed and synchronise it in every process.
    return _is_on or has_a_real_worker()


def is_initialized():
    return _is_on


def get_device_name(device=None):
    return "Ascend910B1"


def device_count():
    return 8


def get_soc_version():
    return _SOC_A2


def reset_peak_memory_stats(device=None):
    """The worker checks that memory has gone down since it started."""
    global _in_use
    _in_use = 1


def mem_get_info(device=None):
    return _MEMORY - _in_use, _MEMORY


def max_memory_allocated(device=None):
    return _in_use


memory_reserved = memory_allocated = max_memory_allocated


def memory_stats(device=None):
    return {"allocated_bytes.all.peak": _in_use, "allocated_bytes.all.current": _in_use}


def is_current_stream_capturing():
    return False


def _nothing(*_):
    pass


graph_pool_handle = synchronize = empty_cache = manual_seed_all = _is_in_bad_fork = _nothing
set_stream = set_op_timeout_ms = _nothing
