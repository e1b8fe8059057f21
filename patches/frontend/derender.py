"""The derender endpoint, which makes a chat reply of the ids that `/inference/v1/generate` gave.

Later releases parse for that endpoint itself too, with the same parser class.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.overlay.declaration import member
from dsv4_patch.patches.frontend._declaration import BEFORE_VALIDATION, frontend_patch
from dsv4_patch.patches.frontend._derender_parser import with_our_parser
from dsv4_patch.patches.frontend._set_aside import before_validation, set_chat_aside
from dsv4_patch.patches.frontend._turn import Turn
from dsv4_patch.patches.frontend._writer import writer_for

_DERENDERER = "vllm.renderers.online_derenderer:OnlineDerenderer"
_VLLM_0_24 = "vllm.entrypoints.serve.render.serving:OpenAIServingRender"

patch = frontend_patch(
    "derender",
    symptom="the derender endpoint loses calls, and returns calls that the model only quoted.",
    upstream="none",
    needed_with=f"{_DERENDERER} | {_VLLM_0_24}.derender_chat_response",
    builds_on=("chat-completions",),
)
_PARSER = "vllm.parser.abstract_parser:Parser"
patch.uses(f"{_PARSER}.parse", "model_output", "request", "model_output_token_ids")
patch.uses(f"{_PARSER}.parse_delta", "delta_text", "delta_token_ids", "request", "finished")


def _set_aside(body: Json, _: Any) -> None:
    if isinstance(body.get("chat_request"), dict):
        set_chat_aside(body["chat_request"])


patch.replaces(BEFORE_VALIDATION, pinned=False)(
    before_validation(("/v1/chat/completions/derender",), _set_aside)
)


@patch.wraps(member(f"{_DERENDERER} | {_VLLM_0_24}", "__init__"), pinned=False)
def use_our_parser(init: Callable[..., None], derenderer: Any, *args: Any, **kwargs: Any) -> None:
    init(derenderer, *args, **kwargs)
    writer = writer_for(derenderer.model_config)
    if writer and derenderer.parser and (turn := Turn.of(derenderer, is_forced=False)).reads_reply:
        derenderer.parser = with_our_parser(derenderer, writer, turn)


@patch.wraps(f"{_DERENDERER}.derender_chat", pinned=False, optional=True)
async def finish_with_tool_calls(
    derender: Callable[..., Any], derenderer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Releases that return only the choices pass the engine's reason on, whatever was parsed."""
    choices = await derender(derenderer, *args, **kwargs)
    if isinstance(choices, list) and writer_for(derenderer.model_config):
        for choice in choices:
            if choice.finish_reason == "stop" and choice.message.tool_calls:
                choice.finish_reason = "tool_calls"
    return choices
