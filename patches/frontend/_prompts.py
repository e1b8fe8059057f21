"""Writes the prompt of a chat request, and settles who will parse its reply."""

import asyncio
from collections.abc import Callable
from typing import Any

from dsv4_patch.chat import Conversation, Prompt, ReplyContext, RequestError, encode, read_request
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.protocol import THINK_OPEN
from dsv4_patch.chat.request import read_tools
from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend._replies import OurTurn, is_ours

_CHAT_FIELDS = {"tool_choice", "reasoning_effort", "thinking", "response_format"}
Preprocessed = tuple[Any, list[Any]]


def keep_sent_messages(request_class: Any) -> Any:
    """pydantic holds lists to OpenAI's types, so it would refuse an image in a tool result."""
    from pydantic import model_validator

    class ChatCompletionRequest(request_class):  # type: ignore[misc]
        __module__, __qualname__ = request_class.__module__, request_class.__qualname__
        _sent_messages: Any = None

        @model_validator(mode="wrap")
        @classmethod
        def _keep_sent_messages(cls, sent: Any, validate: Callable[[Any], Any]) -> Any:
            request = validate(sent)
            if isinstance(sent, dict):
                request._sent_messages = sent["messages"]
            return request

    return ChatCompletionRequest


async def preprocess_chat(
    stock: Callable[..., Any],
    serving: Any,
    request: Any,
    tokenizer: Any,
    messages: Any,
    **options: Any,
) -> Preprocessed:
    """Chat completions, /tokenize, Responses and pooling all come through here."""
    try:
        if serving.model_config.tokenizer_mode == V4_FLAG_VALUE and tokenizer is not None:
            options["messages"] = getattr(request, "_sent_messages", None) or messages
            return await _v4_prompt(serving, request, tokenizer, options)
        rendered: Preprocessed = await stock(serving, request, tokenizer, messages, **options)
        if _is_chat(serving):
            return _from_template(serving, request, rendered, options["tool_dicts"])
        return rendered
    except RequestError as error:
        # Every caller answers with the error and its cause, joined by a space.
        raise ValueError(f"{error.field}:") from ValueError(error.problem)


async def _v4_prompt(
    serving: Any, request: Any, tokenizer: Any, options: dict[str, Any]
) -> Preprocessed:
    tool_parser = options.get("tool_parser")
    reply_is_ours = _is_chat(serving) and (tool_parser is None or is_ours(tool_parser))
    body = {**options, "tools": options.get("tool_dicts")}
    if hasattr(request, "messages"):
        body |= request.model_dump(include=_CHAT_FIELDS, by_alias=True, exclude_unset=True)
    if tool_parser and not reply_is_ours and request.tool_choice != "none":
        # Another parser forces a call in its own way.
        body.pop("tool_choice", None)
        tool_parser(tokenizer).adjust_request(request=request)
    # /tokenize counts a prompt of any length, and one that is to be truncated may be too long.
    must_fit = _is_chat(serving) and request.truncate_prompt_tokens is None
    limit = serving.max_model_len if must_fit else None
    conversation, prompt, ids = await asyncio.to_thread(_write, tokenizer, body, limit)

    engine_prompt = await serving._normalize_prompt_tokens_to_input(request, ids, tokenizer=None)
    engine_prompt["prompt"] = prompt.text
    if getattr(request, "cache_salt", None) is not None:
        engine_prompt["cache_salt"] = request.cache_salt
    if _is_chat(serving):
        # This is all that a reasoning parser is told about the prompt.
        request.chat_template_kwargs = {"thinking": prompt.reply.thinking}
    last = conversation.messages[-1]
    history = [{"role": last.role, "content": last.content}]
    if not reply_is_ours:
        return history, [engine_prompt]
    if conversation.must_call:
        # A grammar for the answer would not let the call through.
        request.response_format = request.structured_outputs = None
    return OurTurn(history, prompt.reply), [engine_prompt]


def _write(
    tokenizer: Any, body: dict[str, Any], limit: int | None
) -> tuple[Conversation, Prompt, list[int]]:
    conversation = read_request(body)
    prompt = encode(conversation, tokenizer.revision)
    return conversation, prompt, tokenizer.prompt_tokenizer.token_ids(prompt, limit)


def _from_template(serving: Any, request: Any, rendered: Preprocessed, tools: Any) -> Preprocessed:
    """Our parsers with a Jinja template, which need not take a prefilled call. Forcing one is
    left to vllm's grammar.
    """
    history, prompts = rendered
    parser = serving.tool_parser or serving.reasoning_parser
    if not is_ours(parser) or request.tool_choice not in ("auto", "none", None):
        return rendered
    may_call = serving.tool_parser and request.tool_choice != "none"
    context = ReplyContext(
        thinking=prompts[0]["prompt"].rstrip().endswith(THINK_OPEN),
        tools=read_tools(Field(tools, "tools")) if may_call else (),
    )
    return OurTurn(history, context), prompts


def _is_chat(serving: Any) -> bool:
    return hasattr(serving, "create_chat_completion")
