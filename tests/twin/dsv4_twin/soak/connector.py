"""A KV connector that moves nothing. Mooncake's needs a transfer engine, and a second server."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA


def _nothing(*args, **kwargs):
    pass


class IdleConnector(KVConnectorBase_V1, SupportsHMA):
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    update_state_after_alloc = build_connector_meta = _nothing

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def request_finished_all_groups(self, request, block_ids):
        return False, None
