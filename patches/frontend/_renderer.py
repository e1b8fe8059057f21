"""A subclass of vllm's V4 renderer that writes our prompts."""

import asyncio
from typing import Any, Protocol

from vllm.renderers.deepseek_v4 import DeepseekV4Renderer

from dsv4_patch.apis import Json
from dsv4_patch.chat import Revision
from dsv4_patch.chat.protocol import THINK_OPEN
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.front_end import WrittenPrompt
from dsv4_patch.patches.frontend._writer import PromptWriter, served_revision, writer_for


class ChatParams(Protocol):
    def get_apply_chat_template_kwargs(self) -> Json: ...


class V4Renderer(DeepseekV4Renderer):  # type: ignore[misc]
    def __init__(self, config: VllmConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        # The renderers of one engine share a writer, which lives as long as any of them does.
        self._writer = writer_for(config.model_config)
        if self._writer is None and tokenizer is not None:
            self._writer = _new_writer(config, tokenizer)

    def render_messages(self, messages: list[Json], params: ChatParams) -> object:
        if self._writer is None:
            return super().render_messages(messages, params)
        # The API server has written the prompt already. `LLM.chat` has not.
        if not isinstance(messages, WrittenPrompt):
            options = params.get_apply_chat_template_kwargs()
            body = {"messages": messages, "tools": options.get("tools")}
            conversation = self._writer.read(body | {"chat_template_kwargs": options})
            messages = WrittenPrompt(conversation, *self._writer.write(conversation))
        return list(messages), {"prompt_token_ids": messages.ids, "prompt": messages.text}

    async def render_messages_async(self, messages: list[Json], params: ChatParams) -> object:
        if self._writer is None:
            return await super().render_messages_async(messages, params)
        if isinstance(messages, WrittenPrompt):
            return self.render_messages(messages, params)
        return await asyncio.to_thread(self.render_messages, messages, params)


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
