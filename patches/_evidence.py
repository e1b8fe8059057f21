"""Evidence about a build that the patches of several groups use."""

from dsv4_patch.overlay.evidence import Evidence, NeverMentions, has, lacks
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches._seams import DSPARK_MODEL, MODEL, RUNNER

_WORKER = "vllm_ascend.worker.worker"

NO_V4_MODEL = Evidence(
    "this vllm-ascend has no V4 model",
    lacks(MODEL),
    NeverMentions("vllm_ascend", "DeepseekV4ForCausalLM"),
)
NO_DSPARK = Evidence(
    "this vllm-ascend has no DSpark drafter for V4",
    lacks(DSPARK_MODEL),
    NeverMentions("vllm_ascend.models", "DSparkDraftModel"),
)

# vllm-ascend has implemented V4 twice. A build that shows neither of these is unknown.
USES_RC3_SCHEDULER = has("vllm_ascend.platform", f"from {RC3_MARKER} import KVStateSchedulerConfig")
RC3_MODEL = Evidence(
    "V4 here is 0.13.0rc3's implementation, which other patches serve",
    has(RC3_MARKER),
    USES_RC3_SCHEDULER,
)
PAGED_MODEL = Evidence(
    "V4 here is the implementation that replaced 0.13.0rc3's",
    lacks(RC3_MARKER),
    has("vllm_ascend.ops.dsa", "self.swa_cache_layer = ..."),
)

ONLY_V2_RUNNER = Evidence(
    "the worker has only the V2 model runner",
    lacks(RUNNER),
    has(_WORKER, "from vllm_ascend.worker.v2.model_runner import NPUModelRunner"),
    NeverMentions(_WORKER, "model_runner_v1"),
)
