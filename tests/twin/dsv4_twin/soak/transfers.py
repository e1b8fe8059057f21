"""The worker's side of a KV connector. Each transfer ends in the step that starts it."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import MagicMock

from vllm.v1.outputs import KVConnectorOutput

from dsv4_patch.overlay.releases import RC3_MARKER

_MOONCAKE, _TRANSFER = (
    ("mooncake_state_connector", "_transfer_kv_cache_groups")
    if find_spec(RC3_MARKER)
    else ("kv_transfer.kv_p2p.mooncake_hybrid_connector", "_transfer_kv_cache_all_groups")
)
_POOL = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store"


def load_from_pool(name, blocks, is_async, is_lost=True, backend="mooncake"):
    """Runs the release's own loader around a mock store, and returns the request's metadata."""
    loader = MagicMock(tp_rank=0, load_async=False, use_layerwise=False, tp_mismatch=False)
    loader.configure_mock(shared_pool=None, worker=None, enable_partial_hash_hits=False)
    loader.token_database.project_group_ids = list
    keys = [(0, 128, "key", b"hash", blocks[0][0])]
    loader.token_database.process_token_key_strings_with_block_ids.return_value = keys
    # What 0.23.0rc1 calls.
    chunks = MagicMock(return_value=[(0, 128, MagicMock(), blocks[0][0])])
    loader.token_database.process_tokens_with_block_ids = chunks
    loader._process_tokens_with_block_ids = chunks
    loader.token_database.prepare_value = loader._prepare_value = lambda *_, block_id, **__: (
        0,
        0,
        block_id,
    )
    loader.backend_name, loader.num_kv_cache_groups = backend, len(blocks)
    loader.m_store.get.return_value = [-1 if is_lost else 0]
    request = MagicMock(req_id=name, block_ids_by_group=blocks, kv_cache_group_ids=[0])
    if is_async:
        import_module(f"{_POOL}.kv_transfer").KVCacheStoreRecvingThread._handle_request(
            loader, request
        )
    else:
        worker = import_module(f"{_POOL}.pool_worker").KVPoolWorker
        if backend == "memcache":
            loader._record_failed_request = partial(worker._record_failed_request, loader)
        request.block_hashes = [b"hash"]
        worker.start_load_kv(loader, MagicMock(requests=[request]))
    loader.m_store.get.assert_called_once()
    return request


def _blocks_to_load(metadata):
    """Reads the metadata of the soak's own connector, or of the real Mooncake connector."""
    pulls = getattr(metadata, "requests", {}).items()
    pulled = {name: each.local_block_ids for name, each in pulls if each.local_block_ids}
    return getattr(metadata, "blocks", pulled)


class Transfers:
    def __init__(self, config, scenario, report):
        self._config, self._scenario, self._report = config, scenario, report
        self._notices_to_repeat = set()
        self._notices = None
        # The blocks that each request has pulled into, until its slots are stamped.
        self.arrived = {}

    def start(self, step):
        """Starts the step's loads. A failed one is left for the slots' check to notice."""
        self._notices = self._transfer(step.kv_connector_metadata)
        return set()

    def end(self, step):
        """Returns what the scheduler is told after the step, if anything."""
        return self._notices

    def _transfer(self, metadata):
        # A MultiConnector's metadata has one item for each of its connectors.
        (metadata,) = getattr(metadata, "metadata", [metadata])
        targets = _blocks_to_load(metadata)
        loads, sends = set(targets), set(getattr(metadata, "requests_to_send", ()))
        failing = loads & set(self._scenario.failed_loads)
        self.arrived |= {name: targets[name] for name in loads - failing}
        self._report.loaded += len(loads - failing)
        if self._scenario.repeats_notices:
            sends, self._notices_to_repeat = sends | self._notices_to_repeat, sends
        if not loads and not sends:
            return None
        notices = KVConnectorOutput(
            finished_recving=loads if self._is_async else None, finished_sending=sends
        )
        fail = getattr(self, f"_fail_in_{self._scenario.failing_in}")
        for name in failing:
            notices.invalid_block_ids |= fail(name, targets[name])
        return notices

    @property
    def _is_async(self):
        return self._config.kv_transfer_config.get_from_extra_config("load_async", True)

    def _fail_in_blocks(self, name, blocks):
        return set(blocks[0])

    def _fail_in_memcache(self, name, blocks):
        return self._fail_in_pool(name, blocks, "memcache")

    def _fail_in_pool(self, name, blocks, backend="mooncake"):
        """Runs the release's own loader and connector, around a store that has lost a key."""
        request = load_from_pool(name, blocks, self._is_async, backend=backend)
        if not self._is_async and request.can_save and request.block_hashes == [b"hash"]:
            self._report.faults.setdefault("wrong save", f"request {name}")
        connector = MagicMock(_vllm_config=self._config)
        connector.connector_worker.get_block_ids_with_load_errors.return_value = set()
        methods = import_module(f"{_POOL}.ascend_store_connector").AscendStoreConnector
        return methods.get_block_ids_with_load_errors(connector)

    def _fail_in_mooncake(self, name, blocks):
        """Runs the release's own thread and connector, around a transfer engine that fails."""
        mooncake = import_module(f"vllm_ascend.distributed.{_MOONCAKE}")
        thread, methods = MagicMock(vllm_config=self._config), mooncake.KVCacheRecvingThread
        thread.engine.batch_transfer_sync_read.return_value = -1
        setattr(thread, _TRANSFER, partial(getattr(methods, _TRANSFER), thread))
        task = MagicMock()
        given = {"request_id": name, "local_block_ids": blocks, "remote_block_ids": blocks}
        task.__getitem__.side_effect = lambda key: given.get(key, MagicMock())
        methods._handle_request(thread, task)
        thread.task_tracker.update_done_task_count.assert_called_once_with(name)
        return mooncake.MooncakeConnector.get_block_ids_with_load_errors(thread)
