"""Removes the two copies of the residual streams that each decoder layer makes.

The copies protect the streams from changes, but nothing changes them: `hc_pre` and `hc_post` only
read them, and attention and the experts get another tensor.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.seams import member
from dsv4_patch.patches._evidence import (
    NO_V4_MODEL,
)
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "residual-clones",
    symptom="each layer copies its residual streams twice, which is not needed.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none",
    delete_when="upstream drops the copies",
    affects=runs_v4,
    guards=Guards.SPEED,
    unsupported_if=(NO_V4_MODEL,),
)
_LAYER = (
    f"{MODEL}.model:DeepseekV4DecoderLayer | {MODEL}.model:DeepseekV2DecoderLayer"
    f" | {MODEL}:DeepseekV2DecoderLayer"
)
patch.assumes(member(_LAYER, "hc_pre"), member(_LAYER, "hc_post"))

_CLONE = "residual = hidden_states.clone()"
# One is before attention, and one is before the experts.
_CLONES_PER_LAYER = 2


@patch.replaces(member(_LAYER, "forward"))
def without_the_clones(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Recompiles upstream's own source without the two calls, and changes nothing else.

    If the method is not as expected, this raises, and the overlay leaves the patch off.
    """
    if inspect.unwrap(forward) is not forward:
        raise ValueError("other code has wrapped it, and recompiling would drop that wrapper")
    lines, first_line = inspect.getsourcelines(forward)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first_line - 1)
    assignments = (node for node in ast.walk(tree) if isinstance(node, ast.Assign))
    clones = [node for node in assignments if ast.unparse(node) == _CLONE]
    if len(clones) != _CLONES_PER_LAYER:
        raise ValueError(f"expected {_CLONES_PER_LAYER} lines `{_CLONE}`, but found {len(clones)}")
    for node in clones:
        node.value = ast.copy_location(ast.Name("hidden_states", ast.Load()), node.value)
    made: dict[str, Callable[..., Any]] = {}
    exec(compile(tree, inspect.getfile(forward), "exec"), forward.__globals__, made)
    return made["forward"]
