"""Compares the prefix cache's contract with the objects of a live engine."""

import gc
import inspect

from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue, KVCacheBlock
from vllm.v1.request import Request

from dsv4_patch.cache.contract import CachedRequest, Managers
from dsv4_patch.cache.eviction_queue import Block, EvictionQueue
from dsv4_patch.patches.kv_cache._managers import EntryManagers


def unmet_contracts():
    """Returns, by the name of each live class, the members that it lacks."""
    gc.unfreeze()
    objects = {type(each): each for each in gc.get_objects()}
    contracts = {
        EntryManagers: Managers,
        Request: CachedRequest,
        KVCacheBlock: Block,
        EvictionQueue: FreeKVCacheBlockQueue,
    }
    return {
        kind.__name__: _unmet(contract, instance)
        for kind, instance in objects.items()
        for base, contract in contracts.items()
        if base in kind.__mro__
    }


def _unmet(contract, instance):
    fields = [name for name in inspect.get_annotations(contract) if not hasattr(instance, name)]
    return fields + [
        name
        for name, method in inspect.getmembers(contract, inspect.isfunction)
        if name[0] != "_" and _arity(getattr(type(instance), name, None)) != _arity(method)
    ]


def _arity(method):
    return method and len(inspect.signature(method).parameters)
