"""Runs the worker's side of the real AscendStore connector, with the stamps as its KV cache.

Only Mooncake is replaced, by a store in this process.
"""

import ctypes
import inspect
import json
import os
from collections import OrderedDict
from itertools import chain
from pathlib import Path
from random import Random
from tempfile import mkdtemp
from threading import Event
from types import MappingProxyType

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, get_kv_transfer_group

_STEPS_PER_LOAD = 3


def uses_the_pool(config):
    transfer = config.kv_transfer_config
    return transfer is not None and transfer.kv_connector == "AscendStoreConnector"


class Store:
    """Stands in for MooncakeDistributedStore. It evicts the key that has been unused longest."""

    values = OrderedDict()  # noqa: RUF012
    capacity = None
    # The chance that a read finds one of its keys evicted, after the look-up found it.
    loss_rate = 0
    rng = Random(0)
    may_read = Event()
    # Where the reads have written, and where those that failed should have.
    written, unwritten = [], []

    def setup(self, *args, **kwargs):
        return 0

    register_buffer = close = setup

    def batch_is_exist(self, keys):
        return [int(key in self.values) for key in keys]

    def batch_put_from_multi_buffers(self, keys, addresses, sizes, config=None):
        for key, *buffers in zip(keys, addresses, sizes, strict=True):
            self.values.setdefault(key, [ctypes.string_at(*each) for each in _distinct(*buffers)])
        self.evict()
        return [0] * len(keys)

    def evict(self):
        while self.capacity and len(self.values) > self.capacity:
            self.values.popitem(last=False)

    def maybe_lose_one(self, keys):
        if self.rng.random() < self.loss_rate:
            self.values.pop(self.rng.choice(keys), None)

    def batch_get_into_multi_buffers(self, keys, addresses, sizes):
        self.may_read.wait()
        self.maybe_lose_one(keys)
        for key, *buffers in zip(keys, addresses, sizes, strict=True):
            if key not in self.values:
                self.unwritten.append(buffers[0][0])
                continue
            self.values.move_to_end(key)
            self.written.append(buffers[0][0])
            for (address, size), data in zip(_distinct(*buffers), self.values[key], strict=True):
                ctypes.memmove(address, data, size)
        return [0 if key in self.values else -1 for key in keys]


def _distinct(addresses, sizes):
    """Every layer has the same stamps, so one copy is enough."""
    return dict.fromkeys(zip(addresses, sizes, strict=True))


class TransferEngine:
    def initialize(self, *args):
        return 0

    register_memory = get_rpc_port = get_engine = initialize


class PoolTransfers:
    """A save ends in the step that starts it. So does a load, unless it runs between steps."""

    # The connector itself writes the stamps.
    arrived = MappingProxyType({})

    def __init__(self, config, scenario, report, plan, stamps, holders):
        from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

        Store.capacity, Store.loss_rate = scenario.pool_keys, scenario.pool_losses
        folder = Path(mkdtemp(dir=config.model_config.model))
        settings = {"metadata_server": "", "master_server_address": "", "protocol": "ascend"}
        (folder / "mooncake.json").write_text(json.dumps(settings))
        os.environ["MOONCAKE_CONFIG_PATH"] = str(folder / "mooncake.json")
        self._report, self._stamps, self._holders = report, stamps, holders
        cache = torch.from_numpy(stamps.memory)[stamps.first_row :][: plan.num_blocks]
        layers = {name: (cache,) for group in plan.kv_cache_groups for name in group.layer_names}
        with set_current_vllm_config(config):
            ensure_kv_transfer_initialized(config, plan)
            self._runner = ActiveKVConnector(config, layers)
        # 0.35.0 may hold notices back for a later output.
        self._runner._polls = False
        self._connector = get_kv_transfer_group()
        self._worker = self._connector.connector_worker

    def start(self, step):
        """Starts the step's loads. Returns the requests whose load has failed."""
        if self._report.steps % _STEPS_PER_LOAD == 0 or not self._worker.load_async:
            Store.may_read.set()
            self._wait_for("kv_recv_thread")
        if self._worker.load_async:
            Store.may_read.clear()
            for block in set(map(self._stamps.block_at, Store.written)) - {0}:
                if not self._holders(0, [block]):
                    self._report.faults.setdefault("freed block", f"a load wrote to block {block}")
        Store.written.clear()
        self._runner.pre_forward(step)
        self._stamps.clear_the_null_block()
        requests = step.kv_connector_metadata.requests
        loads = [each for each in requests if each.load_spec and each.load_spec.can_load]
        self._report.loaded += len(loads)
        unwritten = {self._stamps.block_at(each) for each in Store.unwritten} - {0}
        Store.unwritten.clear()
        return {each.req_id for each in loads if unwritten & set(chain(*each.block_ids_by_group))}

    def end(self, step):
        """Saves what the step has computed. Returns what the scheduler is told."""
        takes_the_step = (
            "scheduler_output" in inspect.signature(self._runner.post_forward).parameters
        )
        notices = self._runner.post_forward(step if takes_the_step else step.finished_req_ids)
        self._wait_for("kv_send_thread")
        return notices

    def _wait_for(self, name):
        if thread := getattr(self._worker, name, None):
            thread.request_queue.join()
