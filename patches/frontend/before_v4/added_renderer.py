"""Adds a renderer for `--tokenizer-mode deepseek_v4`, where vllm has renderers but none for V4."""

from dsv4_patch.patches.frontend._declaration import (
    NO_RENDERERS,
    RENDERER_REGISTRY,
    RENDERER_TABLE,
)
from dsv4_patch.patches.frontend._renders_prompts import expect_our_renderer
from dsv4_patch.patches.frontend.before_v4._declaration import registry_patch, vllm_registers_v4

patch = registry_patch(
    "added-renderer",
    symptom="--tokenizer-mode deepseek_v4 has no renderer, or one with which text in a request can "
    "become control tokens.",
    upstream="vllm 0.20.0 has a renderer for V4",
    table=RENDERER_TABLE,
    entry="_renderer:V4Renderer",
    not_needed_if=(vllm_registers_v4(RENDERER_REGISTRY), NO_RENDERERS),
    builds_on=("tokenizer-mode",),
)
patch.relies_on(RENDERER_REGISTRY, "renderer_cls.from_config(config, tokenizer_kwargs)")
patch.uses("vllm.renderers.base:BaseRenderer.__init__", "config", "tokenizer")
expect_our_renderer(patch)
