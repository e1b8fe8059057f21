"""Ignores a connector's notice that a request's KV has been sent, if the request is gone.

Two connectors, or a timeout and then the peer, may each report one request. The scheduler frees it
on the first notice, and on the second the engine dies at `assert req_id in self.requests`.
"""

from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._seams import MODEL, SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import transfers_v4_kv

patch = Patch(
    "late-notices",
    symptom="a connector's notice about a request that is gone stops the engine.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="vllm-ascend issue 13628",
    delete_when="vllm ignores such notices",
    affects=transfers_v4_kv,
    needed_with=MODEL,
)
patch.uses(f"{SCHEDULER}._update_from_kv_xfer_finished", "kv_connector_output")


@after_the_engine_starts(patch)
def filter_notices(core: Any) -> None:
    if not transfers_v4_kv(core.vllm_config):
        return
    scheduler, update = core.scheduler, core.scheduler._update_from_kv_xfer_finished

    def update_from_kv_xfer_finished(news: Any) -> None:
        if sent := news.finished_sending:
            news.finished_sending = {name for name in sent if name in scheduler.requests}
        update(news)

    scheduler._update_from_kv_xfer_finished = update_from_kv_xfer_finished
