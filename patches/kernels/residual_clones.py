"""Each layer copies its four residual streams twice, to keep them from the sublayer. But `hc_pre`
and `hc_post` only read them, and the sublayer is given another tensor.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.declaration import member
from dsv4_patch.patches._seams import MODEL
from dsv4_patch.patches._servers import runs_v4

patch = Patch(
    "residual-clones",
    symptom="each layer copies its residual streams twice, for nothing.",
    releases={"vllm-ascend": ">=0.13.0rc3"},
    upstream="none",
    delete_when="upstream drops the copies",
    affects=runs_v4,
    guards=Guards.SPEED,
    needed_with=MODEL,
)
_LAYER = (
    f"{MODEL}.model:DeepseekV4DecoderLayer | {MODEL}.model:DeepseekV2DecoderLayer"
    f" | {MODEL}:DeepseekV2DecoderLayer"
)
patch.assumes(member(_LAYER, "hc_pre"), member(_LAYER, "hc_post"))


@patch.replaces(member(_LAYER, "forward"))
def without_the_clones(forward: Callable[..., Any]) -> Any:
    """It is upstream's own source, less two calls, so each release keeps its other steps."""
    lines, first_line = inspect.getsourcelines(forward)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first_line - 1)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and ast.unparse(node) == "residual = hidden_states.clone()":
            node.value = ast.copy_location(ast.Name("hidden_states", ast.Load()), node.value)
    made: dict[str, Any] = {}
    exec(compile(tree, inspect.getfile(forward), "exec"), forward.__globals__, made)
    return made["forward"]
