"""vllm's V4 renderer, with our prompts."""

import asyncio
from typing import Any

from vllm.renderers.deepseek_v4 import DeepseekV4Renderer

from dsv4_patch.chat import Revision
from dsv4_patch.chat.protocol import THINK_OPEN
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches.frontend._prompts import Written
from dsv4_patch.patches.frontend._writer import PromptWriter, served_revision, writer_for


class V4Renderer(DeepseekV4Renderer):  # type: ignore[misc]
    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        # Renderers of one engine share a writer, which lasts as long as any of them.
        self._writer = writer_for(config.model_config)
        if self._writer is None and tokenizer is not None:
            self._writer = _writer(config, tokenizer)

    def render_messages(self, messages: Any, params: Any) -> Any:
        if self._writer is None:
            return super().render_messages(messages, params)
        if not isinstance(messages, Written):
            options = params.get_apply_chat_template_kwargs()
            body = {"messages": messages, "tools": options.get("tools")}
            conversation = self._writer.read(body | {"chat_template_kwargs": options})
            messages = Written(conversation, *self._writer.write(conversation))
        return list(messages), dict(messages.engine_prompt)

    async def render_messages_async(self, messages: Any, params: Any) -> Any:
        if self._writer is None:
            return await super().render_messages_async(messages, params)
        if isinstance(messages, Written):
            return self.render_messages(messages, params)
        return await asyncio.to_thread(self.render_messages, messages, params)


def _writer(config: Any, tokenizer: Any) -> PromptWriter | None:
    model_config = config.model_config
    has_vision = getattr(model_config.hf_config, "vision_n_layers", 0)
    is_multimodal = has_vision or model_config.is_multimodal_model
    if is_multimodal or (revision := served_revision(model_config, tokenizer)) is Revision.V41:
        logger.info("dsv4-patch leaves a multimodal or V4.1 checkpoint's prompts to vllm")
        return None
    # The default differs among releases, and vllm-ascend patches it in some.
    stock_prompt = tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    writer = PromptWriter(tokenizer, revision, stock_prompt.endswith(THINK_OPEN))
    writer.serve(config)
    return writer
