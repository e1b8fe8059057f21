from torch_npu._C import _distributed_c10d

__all__ = ["_distributed_c10d"]


class _NPUTaskGroupHandle:
    pass


def _weak_ref_tensor(tensor):
    return tensor.detach()
