"""Has a prefill node drop a prompt's last token before the prefix cache look-up, and not after.

The decode node computes that token. A hit may cover all of a prompt except its last token. Dropping
the token then leaves nothing to compute, and the engine dies at `assert num_new_tokens > 0`.
"""

from collections.abc import Callable

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.patches._adapters.connectors import truncating_schedulers
from dsv4_patch.patches._adapters.scheduler import EngineCore, Request
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches._seams import (
    ENGINE_CORE,
    HYBRID_CONNECTOR,
    SCHEDULER,
    after_the_engine_starts,
)
from dsv4_patch.patches._servers import transfers_v4_kv

_MOONCAKE = f"{HYBRID_CONNECTOR}:MooncakeConnectorScheduler"
_CONNECTOR = f"{HYBRID_CONNECTOR}:MooncakeConnector"

patch = Patch(
    "repeated-prefill",
    symptom="a prompt that is sent again can stop a prefill node.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.30.0rc1"},
    upstream="0.30.0rc1 drops the token as the request arrives",
    delete_when="no release before 0.30.0rc1 is supported",
    affects=transfers_v4_kv,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(
        RC3_MODEL,
        Evidence(
            "the connector drops the token as the request arrives",
            has(f"{_MOONCAKE}.on_new_request", "self._truncate_request_for_prefill(request)"),
            has(_CONNECTOR, "self.connector_scheduler.on_new_request(request)"),
            has(f"{SCHEDULER}.add_request", "self.connector.on_new_request(request)"),
        ),
    ),
)
patch.relies_on(f"{ENGINE_CORE}.add_request", "self.scheduler.add_request(request)")
patch.relies_on(_CONNECTOR, "self.connector_scheduler: ... = MooncakeConnectorScheduler(...)")
patch.relies_on(_MOONCAKE, "self.need_truncate = ...")
# The connector's own call must then do nothing.
patch.relies_on(f"{_MOONCAKE}._truncate_request_for_prefill", "not params.get('_p_side_truncated')")
patch.relies_on(f"{_MOONCAKE}._truncate_request_for_prefill", "params['_p_side_truncated'] = True")
_ADD_REQUEST = patch.edits_instances("Scheduler", "add_request")


@after_the_engine_starts(patch)
def truncate_on_arrival(core: EngineCore) -> None:
    if not transfers_v4_kv(core.vllm_config):
        return
    connectors = list(truncating_schedulers(core.scheduler.connector))

    def truncate_and_add(add: Callable[[Request], None], request: Request) -> None:
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            for each in connectors:
                # This marks the request, and so does nothing when the connector calls it again.
                each._truncate_request_for_prefill(request)
        add(request)

    _ADD_REQUEST.wrap(core.scheduler, truncate_and_add)
