"""DSpark's loader puts the target's embedding and heads where the draft's own go, and whichever
shard is read last wins.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.patches._servers import drafts_with_dspark

_DRAFTER = "vllm_ascend.models.deepseek_v4.dspark"
_HEADS = ("embed.weight", "head.weight", "hc_head_fn", "hc_head_base", "hc_head_scale")

patch = Patch(
    "dspark-heads",
    symptom="in some shard orders, the target's heads overwrite the drafter's.",
    releases={"vllm-ascend": ">=0.27.1rc1,<0.35.0rc1"},
    upstream="vllm-ascend issue 17094, fixed in 0.35.0rc1",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=drafts_with_dspark,
    guards=Guards.SPEED,
    needed_with=_DRAFTER,
    not_needed_with=f"{_DRAFTER}:_duplicate_context_wkv_weights",
)


@patch.wraps(f"{_DRAFTER}:DSparkDeepseekV4ForCausalLM.load_weights")
def prefer_its_own(load: Callable[..., Any], drafter: Any, weights: Any) -> Any:
    return load(drafter, _without_late_stand_ins(weights))


def _without_late_stand_ins(weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The target's still serve a drafter that has none of its own."""
    own = set()
    for name, weight in weights:
        if name.startswith("mtp.") and (part := name.split(".", 2)[-1]) in _HEADS:
            own.add(part)
        if name not in own:
            yield name, weight
