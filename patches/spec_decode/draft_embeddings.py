"""Gives a drafter the target's embedding and head, if the checkpoint has no copies for it.

DeepSeek's drafters share both with the target. vllm-ascend knows that for some number formats only.
With any other it loads nothing into them, and the drafter reads whatever the memory held.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from dsv4_patch.checkpoint import MTP_COPIES, dspark_copies
from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.releases import RC3_MARKER
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import drafts_for_v4

_MTP = f"{MODEL}.mtp:DeepSeekV4MTP.load_weights | {MODEL}_mtp:DeepSeekV4MTP.load_weights"
# From 0.27.1rc1 on it is in another module, and takes the target's itself.
_DSPARK = f"{MODEL}_dspark:DSparkDeepseekV4ForCausalLM.load_weights"

patch = Patch(
    "draft-embeddings",
    symptom="a drafter without copies of the embedding and head drafts from unloaded memory.",
    releases={"vllm-ascend": ">=0.20.2rc1"},
    upstream="for DSpark, fixed in 0.27.1rc1",
    delete_when="both drafters take the target's in every number format",
    affects=drafts_for_v4,
    guards=Guards.SPEED,
    needed_with=MODEL,
    # There, checkpoint-check refuses such a checkpoint.
    not_needed_with=RC3_MARKER,
)


@patch.wraps(_MTP, pinned=False)
def complete_mtp(load: Callable[..., Any], drafter: Any, weights: Any) -> Any:
    return load(drafter, _with_copies(weights, MTP_COPIES))


@patch.wraps(_DSPARK, pinned=False, optional=True)
def complete_dspark(load: Callable[..., Any], drafter: Any, weights: Any) -> Any:
    return load(drafter, _with_copies(weights, dspark_copies(drafter.model.num_dspark_layers)))


def _with_copies(
    weights: Iterable[tuple[str, Any]], copies: Mapping[str, str]
) -> Iterator[tuple[str, Any]]:
    """Adds, at the end, each copy that did not come. `copies` names them by the target's names."""
    missing, originals = set(copies.values()), {}
    for name, weight in weights:
        missing.discard(name)
        if name in copies:
            originals[copies[name]] = weight
        yield name, weight
    yield from ((name, weight) for name, weight in originals.items() if name in missing)
