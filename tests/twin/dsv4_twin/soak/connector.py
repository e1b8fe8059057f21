"""KV connectors that move nothing. Mooncake's workers need a transfer engine, and a peer."""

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
    names: set[str]


class LoadingConnector(IdleConnector):
    """A decode node's. As Mooncake's does, it loads all of a prompt but its last token."""

    _loads = frozenset()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return 0, False
        return request.num_prompt_tokens - 1 - num_computed_tokens, True

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            request.kv_transfer_params["do_remote_prefill"] = False
            self._loads |= {request.request_id}

    def build_connector_meta(self, scheduler_output):
        loads, self._loads = Loads(set(self._loads)), frozenset()
        return loads
