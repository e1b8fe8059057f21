"""Has a prefill node drop a prompt's last token before the prefix cache is asked, and not after.

The decode node computes that token. A hit may cover all of a prompt but its last token, so dropping
it later can leave nothing to compute, and the engine dies at `assert num_new_tokens > 0`.
"""

from collections.abc import Iterator
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._seams import HYBRID_CONNECTOR, after_the_engine_starts
from dsv4_patch.patches._servers import transfers_v4_kv

_MOONCAKE = f"{HYBRID_CONNECTOR}:MooncakeConnectorScheduler"

patch = Patch(
    "repeated-prefill",
    symptom="a prompt that is sent again can stop a prefill node.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.30.0rc1"},
    upstream="0.30.0rc1 drops the token as the request arrives",
    delete_when="no release before 0.30.0rc1 is supported",
    affects=transfers_v4_kv,
    needed_with=f"{_MOONCAKE}._truncate_request_for_prefill",
    not_needed_with=f"{_MOONCAKE}.on_new_request",
)
patch.uses(f"{_MOONCAKE}._truncate_request_for_prefill", "request")


@after_the_engine_starts(patch)
def truncate_on_arrival(core: Any) -> None:
    if not transfers_v4_kv(core.vllm_config):
        return
    add, truncating = core.scheduler.add_request, list(_truncating(core.scheduler.connector))

    def add_request(request: Any) -> None:
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            for each in truncating:
                # It marks the request, and so does nothing when the connector calls it again.
                each._truncate_request_for_prefill(request)
        add(request)

    core.scheduler.add_request = add_request


def _truncating(connector: Any) -> Iterator[Any]:
    """The scheduler's side of each connector that drops the token, in a MultiConnector too."""
    for inner in getattr(connector, "_connectors", ()):
        yield from _truncating(inner)
    side: Any = getattr(connector, "connector_scheduler", None)
    if hasattr(side, "_truncate_request_for_prefill") and side.need_truncate:
        yield side
