"""Lets vllm find the layer's index in a name such as `layers.0.self_attn.1`.

A LongCat layer has two attentions and two MLPs, so their names hold two numbers. vllm-ascend
expects one number, when it builds attention and when FlashComm1 is on.
"""

from collections.abc import Callable
from functools import wraps

from dsv4_patch.patches.model.longcat import ASCENDS_ATTENTION, longcat_patch

patch = longcat_patch(
    "longcat-layer-names", symptom="building a LongCat fails on an assertion about a layer's name."
)
patch.assumes(ASCENDS_ATTENTION)


@patch.replaces("vllm.model_executor.models.utils:extract_layer_index")
def accept_paired_modules(extract: Callable[[str, int], int]) -> Callable[..., int]:
    @wraps(extract)
    def extract_layer_index(layer_name: str, num_attn_module: int = 1) -> int:
        # This changes the result only for names on which vllm's function would raise.
        for pair in (".self_attn.", ".mlps."):
            layer, found, rest = layer_name.partition(pair)
            if found and num_attn_module == 1 and rest.split(".")[0] in ("0", "1"):
                return extract(layer, 1)
        return extract(layer_name, num_attn_module)

    return extract_layer_index
