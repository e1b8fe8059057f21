"""Makes this process's CPU stand for an NPU. It begins when a worker selects its device."""

import os
import sys
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from dsv4_twin.generator import Generator
from dsv4_twin.host_values import watch_token_counts


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _cpu_for_npu(kwargs["device"])}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if type(kwargs.get("generator")) is Generator:
            kwargs = {**kwargs, "generator": kwargs["generator"].draw()}
        if func is torch.Tensor.to:
            args = tuple(_cpu_for_npu(each) for each in args)
        elif func is torch.Tensor.pin_memory:
            return args[0]
        elif func is torch.Tensor.sub and torch.is_tensor(args[1]) and args[1].dtype == torch.bool:
            # The NPU subtracts booleans, and the CPU refuses to.
            args = (args[0], args[1].to(args[0].dtype))
        return func(*args, **kwargs)


def _cpu_for_npu(value):
    is_npu = type(value) in (str, torch.device) and str(value).startswith("npu")
    return "cpu" if is_npu else value


def has_a_real_worker():
    """The scripted worker needs no device."""
    return "vllm_ascend.worker.worker" in sys.modules


@cache
def power_on():
    """The result keeps the op libraries alive."""
    OnTheCpu().__enter__()
    torch.Tensor.npu = lambda tensor: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Generator = Generator
    # This makes torch.empty fill its result with NaN.
    torch.use_deterministic_algorithms(True, warn_only=True)
    # The CPU has no matmul with a wider result, and inside a custom op no mode could supply one.
    torch.library.impl("aten::mm.dtype", "CPU", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))
    _let_gloo_stand_for_hccl()
    watch_token_counts()
    if os.environ.get("DSV4_TWIN_UNCOMPILED") == "1":
        import_module("vllm.compilation.decorators")._should_ignore_torch_compile = lambda _: True
    release = "ring_state" if find_spec("vllm_ascend.core.kv_state_scheduler") else "paged_state"
    names = ("cann", release, "latent_attention", "v2_sampling")
    return {each: import_module(f"dsv4_twin.bindings.{each}").bind() for each in names}


def _let_gloo_stand_for_hccl():
    for name in ("init_process_group", "new_group"):
        setattr(dist, name, _over_gloo(getattr(dist, name)))
    # A barrier asks C++ for the accelerator, which knows the device only by name.
    torch._C._get_accelerator = lambda: torch.device("cpu")
    backend_for = dist.ProcessGroup._get_backend
    # Only MC2's ops use the name, and the twin has none of them.
    hccl = SimpleNamespace(get_hccl_comm_name=lambda rank: "")
    dist.ProcessGroup._get_backend = lambda group, device: (
        hccl if device.type == "npu" else backend_for(group, device)
    )


def _over_gloo(make_group):
    @wraps(make_group)
    def make(*args, **kwargs):
        return make_group(*args, **kwargs | {"backend": "gloo", "pg_options": None})

    return make


def run_device_ops_on_the_cpu():
    """vllm registers its own Python ops for the NPU's dispatch key."""
    register = torch.library.Library.impl

    @wraps(register)
    def impl(library, op_name, fn, dispatch_key="", **options):
        key = "CPU" if (library.ns, dispatch_key) == ("vllm", "PrivateUse1") else dispatch_key
        return register(library, op_name, fn, key, **options)

    torch.library.Library.impl = impl
