"""vllm takes the top-p of what top-k has left, as the NPU's own op does. vllm-ascend's plain
version takes both of the whole vocabulary, and so keeps more tokens.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._seams import RUNNER
from dsv4_patch.patches._servers import runs_v4

_SAMPLER = "vllm_ascend.sample.sampler"

patch = Patch(
    "top-k-then-top-p",
    symptom="with top_k and top_p together, tokens outside the nucleus are sampled.",
    releases={"vllm-ascend": ">=0.13.0rc3,<0.35.0rc1"},
    upstream="the V2 model runner does it right",
    delete_when="no release with the V1 model runner is supported",
    affects=runs_v4,
    needed_with=RUNNER,
)

# The function below is not told the model, and a worker's process has only one.
_serves_v4 = False


@patch.wraps(f"{RUNNER}.load_model", pinned=False)
def note_the_model(load_model: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    global _serves_v4
    _serves_v4 = runs_v4(runner.vllm_config)
    return load_model(runner, *args, **kwargs)


@patch.wraps(f"{_SAMPLER}:_apply_top_k_top_p_pytorch | {_SAMPLER}:apply_top_k_top_p", pinned=False)
def one_after_the_other(keep: Callable[..., Any], logits: Any, k: Any, p: Any, *rest: Any) -> Any:
    if _serves_v4 and k is not None and p is not None:
        return keep(keep(logits, k, None, *rest), None, p, *rest)
    return keep(logits, k, p, *rest)
