"""Ways to make one kernel fail on purpose, in the last rank alone."""

import os

import torch.distributed as dist


def faulty_kernel(fault):
    """The one that `DSV4_TWIN_<fault>` names: UNCOMPILABLE, WRONG, SLOW or SLOW_WHEN_LARGE."""
    is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
    return os.environ.get(f"DSV4_TWIN_{fault}") if is_last else None
