"""Where vllm and vllm-ascend keep what the patches of several groups act on."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch

MODEL = "vllm_ascend.models.deepseek_v4"
DSPARK_MODEL = f"{MODEL}.dspark | {MODEL}_dspark"
MOE = f"{MODEL}.model:DeepseekV4MoE | {MODEL}:DeepseekV4MoE"
RUNNER = "vllm_ascend.worker.model_runner_v1:NPUModelRunner"
ATTENTION = "vllm_ascend.attention.dsa_v1"
HYBRID_CONNECTOR = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_hybrid_connector"
ENGINE_CORE = "vllm.v1.engine.core:EngineCore"
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
CREATE_MODEL_CONFIG = "vllm.engine.arg_utils:EngineArgs.create_model_config"
SERVE_HTTP = "vllm.entrypoints.launchers.launcher:serve_http | vllm.entrypoints.launcher:serve_http"
CREATE_ENGINE_CONFIG = "vllm.engine.arg_utils:EngineArgs.create_engine_config"


def after_the_engine_starts(patch: Patch) -> Callable[[Callable[[Any], None]], None]:
    """Decorates a function that is given each engine core, once that has its scheduler."""

    def declare(adjust: Callable[[Any], None]) -> None:
        @patch.wraps_actor_method(
            f"{ENGINE_CORE}.__init__",
            after="vllm_ascend.patch.platform.patch_profiling_chunk",
        )
        def start(init: Callable[..., None], core: Any, *args: Any, **kwargs: Any) -> None:
            init(core, *args, **kwargs)
            adjust(core)

    return declare
