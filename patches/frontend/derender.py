"""Uses our parser in the derender endpoint, which turns generated token ids into a chat reply.

The ids come from `/inference/v1/generate`. Later releases can also parse in that endpoint, and use
the same parser class there.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.set_aside import set_derender_aside
from dsv4_patch.overlay.evidence import Evidence, NeverMentions, lacks
from dsv4_patch.overlay.seams import member
from dsv4_patch.patches._adapters.serving import AsyncMethod, HttpRequest
from dsv4_patch.patches.frontend._declaration import frontend_patch
from dsv4_patch.patches.frontend._derender_parser import Derenderer, with_our_parser
from dsv4_patch.patches.frontend._hooks import edits_body
from dsv4_patch.patches.frontend._turn import Turn
from dsv4_patch.patches.frontend._writer import writer_for

_DERENDERER = "vllm.renderers.online_derenderer:OnlineDerenderer"
_VLLM_0_24 = "vllm.entrypoints.serve.render.serving:OpenAIServingRender"
_DERENDERS = f"{_DERENDERER} | {_VLLM_0_24}.derender_chat_response"
_NO_ENDPOINT = Evidence(
    "this vllm has no derender endpoint",
    lacks(_DERENDERS),
    NeverMentions("vllm.entrypoints", "derender"),
)

patch = frontend_patch(
    "derender",
    symptom="the derender endpoint loses tool calls, and returns calls that the model only quoted.",
    upstream="none",
    not_needed_if=(_NO_ENDPOINT,),
    builds_on=("chat-completions",),
)
patch.relies_on(_DERENDERS, "self.parser(...)")
_PARSER = "vllm.parser.abstract_parser:Parser"
patch.uses(f"{_PARSER}.parse", "model_output", "request", "model_output_token_ids")
patch.uses(f"{_PARSER}.parse_delta", "delta_text", "delta_token_ids", "request", "finished")
_PARSER_CLASS = patch.edits_instances("OnlineDerenderer", "parser")


@edits_body(patch, "/v1/chat/completions/derender")
def set_aside(body: Json, _: HttpRequest) -> None:
    set_derender_aside(body)


@patch.wraps(member(f"{_DERENDERER} | {_VLLM_0_24}", "__init__"), pinned=False)
def use_our_parser(
    init: Callable[..., None], derenderer: Derenderer, *args: Any, **kwargs: Any
) -> None:
    init(derenderer, *args, **kwargs)
    writer = writer_for(derenderer.model_config)
    if writer and derenderer.parser and (turn := Turn.of(derenderer, is_forced=False)).parses_reply:
        _PARSER_CLASS.replace(derenderer, with_our_parser(derenderer, writer, turn))


@patch.wraps(f"{_DERENDERER}.derender_chat", pinned=False, optional=True)
async def complete_the_choices(
    derender: AsyncMethod, derenderer: Derenderer, *args: Any, **kwargs: Any
) -> object:
    """Adds `reasoning_content`, and gives a choice with calls the finish reason `tool_calls`.

    The releases that return a plain list of choices pass the engine's reason on unchanged.
    """
    result: Any = await derender(derenderer, *args, **kwargs)
    if writer_for(derenderer.model_config):
        is_plain = isinstance(result, list)
        for choice in result if is_plain else result[0]:
            choice.message.reasoning_content = choice.message.reasoning
            if is_plain and choice.finish_reason == "stop" and choice.message.tool_calls:
                choice.finish_reason = "tool_calls"
    return result
