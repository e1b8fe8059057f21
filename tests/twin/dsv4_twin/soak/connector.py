"""KV connectors that move no data. Mooncake's own would need a transfer engine and a peer."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


def _nothing(*args, **kwargs):
    pass


class IdleConnector(KVConnectorBase_V1, SupportsHMA):
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    update_state_after_alloc = build_connector_meta = _nothing

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def request_finished_all_groups(self, request, block_ids):
        return False, None


@dataclass
class Loads(KVConnectorMetadata):
    # For each request, its block table in each group.
    blocks: dict[str, tuple[list[int], ...]]


class LoadingConnector(IdleConnector):
    """Loads all of a prompt except its last token, either between steps or within one."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._loads = {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return 0, False
        is_async = self._kv_transfer_config.get_from_extra_config("load_async", True)
        return request.num_prompt_tokens - 1 - num_computed_tokens, is_async

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            request.kv_transfer_params["do_remote_prefill"] = False
            self._loads[request.request_id] = blocks.get_block_ids()

    def build_connector_meta(self, scheduler_output):
        loads, self._loads = Loads(self._loads), {}
        return loads
