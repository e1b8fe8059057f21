"""Runs AscendStore's layerwise worker on the stamps. A store in this process replaces Memcache."""

import ctypes
import os
from threading import Event
from types import SimpleNamespace

from dsv4_twin.soak.pool import PoolTransfers, Store

_SAVE = 0


class Memcache(Store):
    """Stands in for DistributedObjectStore. A key's address in the pool is that of a buffer."""

    may_write = Event()
    # The keys that are being written, and those that are being read.
    unfinished, leased = {}, {}

    init = register_buffer = Store.setup

    def batch_alloc(self, keys, sizes, *_):
        for key, size in zip(keys, sizes, strict=True):
            self.unfinished.setdefault(key, ctypes.create_string_buffer(size))
        return [ctypes.addressof(self.unfinished[key]) for key in keys]

    def batch_write_finish(self, keys, results):
        for key, result in zip(keys, results, strict=True):
            if (buffer := self.unfinished.pop(key, None)) and not result:
                self.values.setdefault(key, buffer)
        self.evict()
        return [0] * len(keys)

    def batch_get_key_info(self, keys):
        return [_describe(self.leased.get(key) or self.values.get(key)) for key in keys]

    def batch_add_lease(self, keys, _):
        self.maybe_lose_one(keys)
        for key in filter(self.values.__contains__, keys):
            self.values.move_to_end(key)
            self.leased[key] = self.values[key]
        return [0 if key in self.values else -1 for key in keys]

    def batch_remove_lease(self, keys):
        for key in keys:
            self.leased.pop(key, None)
        return 0

    def batch_copy(self, in_pool, on_device, sizes, direction):
        if direction == _SAVE:
            self.may_write.wait()
        ends = (in_pool, on_device) if direction == _SAVE else (on_device, in_pool)
        for each in zip(*(map(int, column) for column in (*ends, sizes)), strict=True):
            ctypes.memmove(*each)
        return 0


def _describe(buffer):
    addresses = [ctypes.addressof(buffer)] if buffer else []
    return SimpleNamespace(size=lambda: len(buffer or ""), gva_list=lambda: addresses)


class LayerwiseTransfers(PoolTransfers):
    """All layers share their stamps. So every layer loads first, and the saves wait for the end."""

    def __init__(self, config, *args):
        os.environ["MMC_LOCAL_CONFIG_PATH"] = os.devnull
        super().__init__(config, *args)
        # The drafter's layers count too.
        layers = range(self._worker._get_num_local_layers())
        self._layers = [f"model.layers.{each}.self_attn.attn" for each in layers]
        self._failed, record = set(), self._worker._record_failed_request
        self._worker._record_failed_request = lambda each: (
            self._failed.add(each.req_id),
            record(each),
        )

    def start(self, step):
        from vllm_ascend.attention.dsa_v1 import attention_transfer_window

        self._failed.clear()
        self._runner.pre_forward(step)
        Memcache.may_write.clear()
        for layer in self._layers if step.total_num_scheduled_tokens else ():
            self._connector.wait_for_layer_load(layer)
            with attention_transfer_window():
                self._connector.save_kv_layer(layer, None, None)
        self._stamps.clear_the_null_block()
        specs = filter(None, (each.load_spec for each in step.kv_connector_metadata.requests))
        loads = (
            each.can_load and each.kvpool_cached_tokens > each.vllm_cached_tokens for each in specs
        )
        self._report.loaded += sum(loads)
        return self._failed

    def end(self, step):
        Memcache.may_write.set()
        return super().end(step)
