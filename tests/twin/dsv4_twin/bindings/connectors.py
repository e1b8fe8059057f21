"""Has a KV connector move the fp32 caches that the twin computes with, and not the runner's."""

from copy import deepcopy
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

_SIZES_IN_BYTES = {"size", "offset", "layer_stride", "block_stride"}


def have_connectors_move(in_fp32, growth=1):
    """`in_fp32` maps a runner's tensor to the twin's, which has `growth` times its bytes."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    create = KVConnectorFactory.create_connector

    def create_connector(config, role, kv_cache_config=None):
        if role.name != "WORKER":
            return create(config, role, kv_cache_config)
        plan = deepcopy(kv_cache_config)
        for tensor in plan.kv_cache_tensors if plan else ():
            for name in filter(partial(hasattr, tensor), _SIZES_IN_BYTES):
                setattr(tensor, name, getattr(tensor, name) * growth)
        connector = create(config, role, plan)
        register = connector.register_kv_caches
        connector.register_kv_caches = lambda *caches: register(
            *tree_map_only(torch.Tensor, in_fp32, caches)
        )
        return connector

    KVConnectorFactory.create_connector = create_connector
