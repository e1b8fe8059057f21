"""Makes one of vllm's renderers write our prompts."""

import asyncio
from typing import Any, Protocol, cast

from dsv4_patch.apis import Json
from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.patches._adapters.front_end import WrittenPrompt
from dsv4_patch.patches._adapters.serving import HttpApp, renderers_of
from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend._writer import PromptWriter, writer_for


class ChatParams(Protocol):
    def get_apply_chat_template_kwargs(self) -> Json: ...


class RendersPrompts:
    """A mixin for a renderer class. Without a writer, it leaves the prompts to that class."""

    _writer: PromptWriter | None = None

    def render_messages(self, messages: list[Json], params: ChatParams) -> object:
        if self._writer is None:
            return cast(Any, super()).render_messages(messages, params)
        # The API server has written the prompt already. `LLM.chat` has not.
        if not isinstance(messages, WrittenPrompt):
            options = params.get_apply_chat_template_kwargs()
            body = {"messages": messages, "tools": options.get("tools")}
            conversation = self._writer.read(body | {"chat_template_kwargs": options})
            messages = WrittenPrompt(conversation, *self._writer.write(conversation))
        return list(messages), {"prompt_token_ids": messages.ids, "prompt": messages.text}

    async def render_messages_async(self, messages: list[Json], params: ChatParams) -> object:
        if self._writer is None:
            return await cast(Any, super()).render_messages_async(messages, params)
        if isinstance(messages, WrittenPrompt):
            return self.render_messages(messages, params)
        return await asyncio.to_thread(self.render_messages, messages, params)


def expect_our_renderer(patch: Patch) -> None:
    """Declares that the patch has taken effect only if the API server renders with our class."""

    @patch.checks_effect(Moment.APP_BUILT)
    def other_renderer(app: HttpApp) -> str | None:
        config = app.state.vllm_config.model_config
        if config.tokenizer_mode != V4_FLAG_VALUE:
            return None
        renderers = renderers_of(app)
        for renderer in renderers:
            if not isinstance(renderer, RendersPrompts):
                return f"this server renders with {type(renderer).__name__}"
            if renderer._writer is not writer_for(config):
                return "the renderer and the API server have different model configs"
        return None if renderers else "no renderer of this server can be found"
