"""One path for chat completions, whatever the release and the tool choice.

Stock runs with its parsers, and vllm-ascend's patches to them, out of the way. Ours reads the raw
text, knowing whether the model or a limit ended it. Where vllm would force a call with a JSON
grammar, which V4 was not trained on, the prompt opens the call instead.
"""

from dsv4_patch.overlay.declaration import member
from dsv4_patch.patches.frontend._chat import create_chat_completion
from dsv4_patch.patches.frontend._declaration import (
    BEFORE_VALIDATION,
    SERVING_CHAT,
    frontend_patch,
)
from dsv4_patch.patches.frontend._prompts import preprocess_chat
from dsv4_patch.patches.frontend._set_aside import before_validation, set_chat_aside
from dsv4_patch.patches.frontend._writer import forget_prompts

patch = frontend_patch(
    "chat-completions",
    symptom="calls are lost or leak as text, cut-off ones look runnable, and agents' history is "
    "refused.",
    upstream="https://github.com/vllm-project/vllm/issues/58228",
)

_RC3_SERVING = "vllm.entrypoints.openai.serving_engine:OpenAIServing"
_PROMPT_STEP = (
    "vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat"
    " | vllm.entrypoints.serve.render.serving:OpenAIServingRender.preprocess_chat"
    f" | {_RC3_SERVING}._preprocess_chat"
)
_PATHS = ("/v1/chat/completions", "/v1/chat/completions/render", "/tokenize")

patch.assumes(
    member(SERVING_CHAT, "chat_completion_full_generator"),
    member(SERVING_CHAT, "chat_completion_stream_generator"),
)
patch.assumes(
    member(SERVING_CHAT, "_create_chat_completion"),
    member(SERVING_CHAT, "chat_completion_stream_generator_raw"),
    f"{_RC3_SERVING}._normalize_prompt_tokens_to_input",
    optional=True,
)
patch.replaces(BEFORE_VALIDATION, pinned=False)(before_validation(_PATHS, set_chat_aside))
patch.wraps(_PROMPT_STEP)(preprocess_chat)
patch.wraps(member(SERVING_CHAT, "create_chat_completion"))(create_chat_completion)
patch.wraps("vllm.v1.engine.async_llm:AsyncLLM.reset_prefix_cache", pinned=False)(forget_prompts)
