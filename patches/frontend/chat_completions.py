"""Serves chat completions in the same way on every release, and for every `tool_choice`.

vllm runs without its parsers, and so without vllm-ascend's patches to them. Our parser reads the
raw text, and knows whether the model or a limit ended it. To force a tool call, the prompt opens
the call. vllm would use a JSON grammar, and V4 was not trained on calls in JSON.
"""

from functools import partial

from dsv4_patch.apis import Json
from dsv4_patch.apis.keep_alive import with_keep_alives
from dsv4_patch.apis.sample_turn import CHAT
from dsv4_patch.apis.set_aside import set_chat_aside
from dsv4_patch.overlay import Moment
from dsv4_patch.overlay.seams import member
from dsv4_patch.patches._adapters.serving import HttpApp, HttpRequest
from dsv4_patch.patches._middleware import add_innermost
from dsv4_patch.patches.frontend._chat import create_chat_completion
from dsv4_patch.patches.frontend._declaration import SERVING_CHAT, frontend_patch
from dsv4_patch.patches.frontend._hooks import before_listening, edits_body
from dsv4_patch.patches.frontend._keep_alives import keep_alive_for
from dsv4_patch.patches.frontend._probe import fault_in
from dsv4_patch.patches.frontend._prompts import preprocess_chat
from dsv4_patch.patches.frontend._writer import forget_prompts

patch = frontend_patch(
    "chat-completions",
    symptom="tool calls are lost or leak as text, cut-off calls look complete, and the history "
    "that agents send is rejected.",
    upstream="https://github.com/vllm-project/vllm/issues/58228",
)

_PREPROCESS_CHAT = (
    "vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat"
    " | vllm.entrypoints.serve.render.serving:OpenAIServingRender.preprocess_chat"
    " | vllm.entrypoints.serve.render.serving:OpenAIServingRender._preprocess_chat"
    " | vllm.entrypoints.openai.serving_engine:OpenAIServing._preprocess_chat"
)
# vllm 0.18.0 has a second copy of that method, for the Responses API and /tokenize.
_SECOND_PREPROCESS_CHAT = "vllm.entrypoints.openai.engine.serving:OpenAIServing._preprocess_chat"

patch.assumes(
    member(SERVING_CHAT, "chat_completion_full_generator"),
    member(SERVING_CHAT, "chat_completion_stream_generator"),
)
patch.assumes(
    member(SERVING_CHAT, "_create_chat_completion"),
    member(SERVING_CHAT, "chat_completion_stream_generator_raw"),
    optional=True,
)
_MIDDLEWARE = patch.edits_instances("APIRouter", "middleware_stack")


@before_listening(patch)
def keep_streams_alive(app: HttpApp) -> None:
    """Serves the streams of every API."""
    add_innermost(_MIDDLEWARE, app, partial(with_keep_alives, keep_alive_for=keep_alive_for))


@edits_body(patch, "/v1/chat/completions", "/v1/chat/completions/render", "/tokenize")
def set_aside(body: Json, _: HttpRequest) -> None:
    set_chat_aside(body)


patch.wraps(_PREPROCESS_CHAT)(preprocess_chat)
patch.wraps(_SECOND_PREPROCESS_CHAT, optional=True)(preprocess_chat)
patch.wraps(member(SERVING_CHAT, "create_chat_completion"))(create_chat_completion)
patch.wraps("vllm.v1.engine.async_llm:AsyncLLM.reset_prefix_cache", pinned=False)(forget_prompts)


@patch.probes(Moment.APP_BUILT, is_whole_fault=False)
def try_a_turn(app: HttpApp) -> str | None:
    return fault_in(CHAT, app)
