"""A renderer that writes our prompts with the tokenizer of `tokenizer-mode`."""

from vllm.renderers.base import BaseRenderer
from vllm.tokenizers import cached_get_tokenizer

from dsv4_patch.apis import Json
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.serving import has_tokenizer
from dsv4_patch.patches.frontend._renders_prompts import RendersPrompts
from dsv4_patch.patches.frontend.before_v4._tokenizer import V4Chat


class V4Renderer(RendersPrompts, BaseRenderer):  # type: ignore[misc]
    @classmethod
    def from_config(cls, config: VllmConfig, tokenizer_kwargs: Json) -> "V4Renderer":
        if not has_tokenizer(config.model_config):
            return cls(config, None)
        tokenizer = cached_get_tokenizer(tokenizer_cls=V4Chat, **tokenizer_kwargs)
        tokenizer.use_checkpoint(config)
        renderer = cls(config, tokenizer)
        renderer._writer = tokenizer.writer
        return renderer
