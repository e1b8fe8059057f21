"""Writes our prompts for `--tokenizer-mode deepseek_v4`, on releases that have that mode."""

from dsv4_patch.overlay.evidence import Evidence, NeverMentions, lacks
from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend._declaration import (
    NO_RENDERERS,
    PACKAGE,
    RENDERER_REGISTRY,
    RENDERER_TABLE,
    frontend_patch,
)
from dsv4_patch.patches.frontend._renders_prompts import expect_our_renderer

_STOCK = "vllm.renderers.deepseek_v4:DeepseekV4Renderer"
_NO_V4_RENDERER = Evidence(
    "this vllm has no renderer for V4, so added-renderer adds one",
    lacks(_STOCK),
    NeverMentions("vllm.renderers", V4_FLAG_VALUE),
)

patch = frontend_patch(
    "renderer",
    symptom="text in a request can become control tokens, prompts differ from those that the model "
    "was trained on, and every turn tokenises the whole chat again.",
    upstream="https://github.com/vllm-project/vllm/issues/46256",
    not_needed_if=(NO_RENDERERS, _NO_V4_RENDERER),
)

patch.uses(f"{_STOCK}.__init__", "config", "tokenizer")
patch.uses(f"{_STOCK}.render_messages", "messages", "params")
patch.uses(f"{_STOCK}.render_messages_async", "messages", "params")
patch.relies_on(RENDERER_REGISTRY, "module, class_name = self.renderers[...]")
patch.uses("vllm.transformers_utils.repo_utils:get_hf_file_bytes")
patch.registers(RENDERER_TABLE, V4_FLAG_VALUE, (f"{PACKAGE}._renderer", "V4Renderer"))
expect_our_renderer(patch)
