"""Writes our prompts for `--tokenizer-mode deepseek_v4`, on releases that have that mode."""

from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend._declaration import OWN_V4_TOKENIZER, PACKAGE, frontend_patch

patch = frontend_patch(
    "renderer",
    symptom="text in a request can become control tokens, prompts differ from those that the model "
    "was trained on, and every turn tokenises the whole chat again.",
    upstream="https://github.com/vllm-project/vllm/issues/46256",
    needed_with=OWN_V4_TOKENIZER,
)

_STOCK = "vllm.renderers.deepseek_v4:DeepseekV4Renderer"
patch.uses(f"{_STOCK}.__init__", "config", "tokenizer")
patch.uses(f"{_STOCK}.render_messages", "messages", "params")
patch.uses(f"{_STOCK}.render_messages_async", "messages", "params")
patch.uses("vllm.renderers.registry:RendererRegistry.register", "module", "class_name")
patch.uses("vllm.transformers_utils.repo_utils:get_hf_file_bytes")
patch.registers(
    "vllm.renderers.registry:RENDERER_REGISTRY.renderers",
    V4_FLAG_VALUE,
    (f"{PACKAGE}._renderer", "V4Renderer"),
)
