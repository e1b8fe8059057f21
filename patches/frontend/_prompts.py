"""Writes our prompt in `preprocess_chat`, where vllm turns the messages of any API into one."""

import asyncio
from dataclasses import replace
from typing import Any, cast

from dsv4_patch.apis import Json
from dsv4_patch.apis.generation import Generation
from dsv4_patch.chat import Conversation, Prompt, ReplyContext, RequestError
from dsv4_patch.chat.context_window import Overflow, TooManyTokens
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_choices
from dsv4_patch.chat.protocol import THINK_OPEN
from dsv4_patch.chat.request import without_force
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.chat.tools import read_tools
from dsv4_patch.patches._adapters.api_requests import (
    ToolRequest,
    cache_salt,
    choices_field,
    is_chat,
    skips_special_tokens,
    truncation,
    wants_token_strings,
)
from dsv4_patch.patches._adapters.front_end import Preprocessed, WrittenPrompt, front_end
from dsv4_patch.patches._adapters.grammars import strictness_of
from dsv4_patch.patches._adapters.serving import (
    AsyncMethod,
    ModelHandler,
    default_template_kwargs,
    parser_argument,
    without_parser_arguments,
)
from dsv4_patch.patches.frontend._call_grammar import call_grammar
from dsv4_patch.patches.frontend._reply_room import make_room, needing_one_token, wants_a_reply
from dsv4_patch.patches.frontend._request_body import chat_body, set_thinking
from dsv4_patch.patches.frontend._turn import Turn
from dsv4_patch.patches.frontend._writer import PromptWriter, writer_for

# /tokenize looks up the string of each token on the event loop.
_MAX_TOKEN_STRINGS = 1 << 18


async def preprocess_chat(
    stock: AsyncMethod, handler: ModelHandler, request: ToolRequest, *args: Any, **options: Any
) -> Preprocessed:
    """Wraps vllm's method of this name. On every release, the last of `args` is the messages."""
    tokenizer = front_end().tokenizer(handler, args)
    writer, turn = writer_for(handler.model_config), Turn.current()
    try:
        if writer is None:
            if not (turn and turn.parses_reply):
                return cast(Preprocessed, await stock(handler, request, *args, **options))
            skips = skips_special_tokens(request)
            with needing_one_token(request):
                rendered: Preprocessed = await stock(handler, request, *args, **options)
            # vllm's parser has turned this off, which would let BOS into the text.
            request.skip_special_tokens = skips
            _track_stock_prompt(turn, request, tokenizer, rendered, options)
            return rendered
        prompt = await _write(writer, handler, request, args[-1], tokenizer, options)
    except RequestError as error:
        raise front_end().client_error(str(error)) from None
    if turn and turn.parses_reply:
        options = without_parser_arguments(options)
    return await front_end().finish_prompt(stock, handler, request, prompt, tokenizer, options)


async def _write(
    writer: PromptWriter,
    handler: ModelHandler,
    request: ToolRequest,
    messages: list[Json],
    tokenizer: HfTokenizer,
    options: Json,
) -> WrittenPrompt:
    turn = Turn.current()
    parses_reply = turn is not None and turn.parses_reply
    set_aside = turn.set_aside if turn else {}
    body = chat_body(handler, request, messages, options.get("tool_dicts"), set_aside)
    if not parses_reply:
        # The parser that reads the reply has its own way to force a call.
        body["tool_choice"] = without_force(body.get("tool_choice"))
    # A prompt may be too long if it is only counted, as by /tokenize, or if it will be truncated.
    window = handler.model_config.max_model_len if wants_a_reply(request) else None
    limit = window if truncation(request) is None else None

    grammar: Json | None = None

    def write() -> tuple[Conversation, Prompt, list[int]]:
        nonlocal grammar
        conversation = writer.read(body, default_template_kwargs(handler))
        if turn and parses_reply and turn.grammar_config:
            strictness = strictness_of(parser_argument(options))
            grammar = call_grammar(conversation, request, turn.grammar_config, strictness)
            conversation = replace(conversation, has_call_grammar=bool(grammar))
        # Each LoRA adapter has its own entries in the token cache, as in the prefix cache. So has
        # /tokenize: it needs no API key, and must not reveal what the other endpoints were sent.
        salt = (cache_salt(request), request.model, turn is not None)
        return conversation, *writer.write(conversation, limit, salt)

    try:
        conversation, prompt, ids = await asyncio.to_thread(write)
    except TooManyTokens as error:
        raise Overflow(error.counted, window) if window else error from None
    if wants_token_strings(request) and len(ids) > _MAX_TOKEN_STRINGS:
        raise RequestError("return_token_strs", f"takes at most {_MAX_TOKEN_STRINGS:,} tokens")
    if window:
        ids = make_room(request, ids, window)
        check_choices(Field(choices_field(request), "n"), len(ids))
    if is_chat(request):
        set_thinking(request, prompt.reply.thinking)
    if turn and parses_reply:
        last = conversation.messages[-1]
        _ask_for_raw_text(request)
        echo = _echo_text(last.role, last.content)
        turn.generations.append(Generation(prompt.reply, ids, tokenizer, echo, grammar))
    return WrittenPrompt(conversation, prompt, ids)


def _track_stock_prompt(
    turn: Turn, request: ToolRequest, tokenizer: HfTokenizer, rendered: Preprocessed, options: Json
) -> None:
    """Prepares to parse the reply to a prompt that vllm wrote, for example from a chat template."""
    history, (engine_prompt,) = rendered
    ids = engine_prompt["prompt_token_ids"]
    may_call = turn.parses_calls and request.tool_choice != "none"
    context = ReplyContext(
        thinking=tokenizer.decode(ids[-8:]).rstrip().endswith(THINK_OPEN),
        tools=read_tools(Field(options["tool_dicts"], "tools")) if may_call else (),
    )
    last = history[-1] if history else {}
    _ask_for_raw_text(request)
    echo = _echo_text(last.get("role"), last.get("content"))
    turn.generations.append(Generation(context, ids, tokenizer, echo))


def _ask_for_raw_text(request: ToolRequest) -> None:
    """Stops vllm from adding text to a chat reply, and from looking for tool calls in it."""
    if is_chat(request):
        request.tool_choice, request.echo = "none", False


def _echo_text(role: str | None, content: object) -> str:
    """Returns what `echo` puts before the reply, given the last message."""
    return content if role == "assistant" and isinstance(content, str) else ""
