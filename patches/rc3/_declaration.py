"""What the patches to vllm-ascend 0.13.0rc3's own V4 code have in common."""

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
    PAGED_MODEL,
    USES_RC3_SCHEDULER,
)
from dsv4_patch.patches._servers import runs_v4

PROPOSER = "vllm_ascend.spec_decode.mtp_proposer:MtpProposer"
SCHEDULER = f"{RC3_MARKER}:KVStateScheduler"
COORDINATOR = (
    "vllm_ascend.patch.platform.patch_kv_cache_coordinator:KVCacheCoordinatorWithMultiPool"
)


def rc3_patch(name: str, *, symptom: str, upstream: str, changes_kv: bool = False) -> Patch:
    patch = Patch(
        name,
        symptom=symptom,
        releases={"vllm-ascend": "==0.13.0rc3"},
        upstream=upstream,
        delete_when="0.13.0rc3 is no longer supported",
        affects=runs_v4,
        not_needed_if=(PAGED_MODEL,),
        unsupported_if=(NO_V4_MODEL,),
        changes_kv=changes_kv,
    )
    patch.statements.append(USES_RC3_SCHEDULER)
    return patch
