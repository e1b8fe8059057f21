"""Ignores a connector's notice that a request's KV has been sent, if the request is gone.

One request can be reported twice: by two connectors, or by a timeout and then by the peer. The
scheduler frees it on the first notice. On the second, the engine dies at
`assert req_id in self.requests`.
"""

from collections.abc import Callable

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.connectors import KVConnectorOutput
from dsv4_patch.patches._adapters.scheduler import EngineCore
from dsv4_patch.patches._evidence import NO_V4_MODEL
from dsv4_patch.patches._seams import SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import transfers_v4_kv
from dsv4_patch.patches.kv_cache._notices import drop_stale_sends
from dsv4_patch.patches.kv_cache._scheduler_code import relies_on_each_scheduler

patch = Patch(
    "late-notices",
    symptom="a connector's notice about a request that is gone stops the engine.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="vllm-ascend issue 13628",
    delete_when="vllm ignores such notices",
    affects=transfers_v4_kv,
    unsupported_if=(NO_V4_MODEL,),
)
patch.uses(f"{SCHEDULER}._update_from_kv_xfer_finished", "kv_connector_output")
relies_on_each_scheduler(patch, "update_from_output", "self._update_from_kv_xfer_finished(...)")
patch.relies_on(
    f"{SCHEDULER}._update_from_kv_xfer_finished", "kv_connector_output.finished_sending"
)
_READ_NOTICES = patch.edits_instances("Scheduler", "_update_from_kv_xfer_finished")


@after_the_engine_starts(patch)
def filter_notices(core: EngineCore) -> None:
    def read_the_expected(read: Callable[..., None], notices: KVConnectorOutput) -> None:
        drop_stale_sends(core.scheduler, notices)
        read(notices)

    if transfers_v4_kv(core.vllm_config):
        _READ_NOTICES.wrap(core.scheduler, read_the_expected)
