"""Writes our prompts for `LLM.chat`, which does not use the API server's code."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

from dsv4_patch.patches._adapters.serving import ModelHandler
from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend._writer import PromptWriter
from dsv4_patch.patches.frontend.rc3._declaration import vllm_0_13_patch

patch = vllm_0_13_patch(
    "offline-chat",
    symptom="LLM.chat asks for a chat template, which V4 does not have.",
    upstream="vllm 0.20.2 renders V4 prompts offline too",
)

_TARGET = "vllm.entrypoints.llm:LLM.preprocess_chat"


class _V4Tokenizer(Protocol):
    writer: PromptWriter


class _Llm(ModelHandler, Protocol):
    def get_tokenizer(self) -> _V4Tokenizer: ...


@patch.wraps(_TARGET)
def write_prompts(
    preprocess: Callable[..., object], llm: _Llm, *args: Any, **kwargs: Any
) -> object:
    if llm.model_config.tokenizer_mode != V4_FLAG_VALUE:
        return preprocess(llm, *args, **kwargs)
    body = inspect.signature(preprocess).bind(llm, *args, **kwargs).arguments
    messages = body["messages"]
    batch = messages if messages and isinstance(messages[0], list) else [messages]
    writer = llm.get_tokenizer().writer
    conversations = (writer.read({**body, "messages": each}) for each in batch)
    return [{"prompt_token_ids": writer.write(each)[1]} for each in conversations]
