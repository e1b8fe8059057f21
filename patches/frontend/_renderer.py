"""A subclass of vllm's V4 renderer that writes our prompts."""

from typing import Any

from vllm.renderers.deepseek_v4 import DeepseekV4Renderer

from dsv4_patch.chat import Revision
from dsv4_patch.chat.protocol import THINK_OPEN
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches.frontend._renders_prompts import RendersPrompts
from dsv4_patch.patches.frontend._writer import PromptWriter, served_revision, writer_for


class V4Renderer(RendersPrompts, DeepseekV4Renderer):  # type: ignore[misc]
    def __init__(self, config: VllmConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        # The renderers of one engine share a writer, which lives as long as any of them does.
        self._writer = writer_for(config.model_config)
        if self._writer is None and tokenizer is not None:
            self._writer = _new_writer(config, tokenizer)


def _new_writer(config: VllmConfig, tokenizer: Any) -> PromptWriter | None:
    model_config = config.model_config
    has_vision = getattr(model_config.hf_config, "vision_n_layers", 0)
    is_multimodal = has_vision or model_config.is_multimodal_model
    if is_multimodal or (revision := served_revision(model_config, tokenizer)) is Revision.V41:
        logger.info("dsv4-patch leaves a multimodal or V4.1 checkpoint's prompts to vllm")
        return None
    # Whether the model thinks by default depends on the release, and vllm-ascend may patch it.
    stock_prompt = tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    writer = PromptWriter(tokenizer, revision, stock_prompt.endswith(THINK_OPEN))
    writer.serve(config)
    return writer
