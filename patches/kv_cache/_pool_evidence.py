"""Evidence that the patches of the AscendStore pool share."""

from dsv4_patch.overlay.evidence import Evidence, NeverMentions
from dsv4_patch.patches._evidence import RC3_MODEL

NO_HYBRID_POOL = Evidence(
    "its KV pool does not take a cache with several groups",
    *RC3_MODEL.conditions,
    NeverMentions("vllm_ascend.distributed.kvpool", "SupportsHMA"),
)
