"""vllm's prompt step, through which every API's messages go."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.chat import Conversation, Prompt, ReplyContext, RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_choices
from dsv4_patch.chat.protocol import THINK_OPEN
from dsv4_patch.chat.request import read_tools
from dsv4_patch.patches.frontend._call_grammar import drop_answer_format, use_call_grammar
from dsv4_patch.patches.frontend._request_body import chat_body, declares, server_defaults
from dsv4_patch.patches.frontend._turn import Turn, set_thinking
from dsv4_patch.patches.frontend._writer import PromptWriter, writer_for

_PARSERS = ("parser", "tool_parser", "reasoning_parser")
# /tokenize looks each one up on the event loop.
_MOST_TOKEN_STRINGS = 1 << 18
Preprocessed = tuple[Any, list[Any]]


class Written(list[Json]):
    """Stands for the messages, of which stock needs only the last, and carries their prompt."""

    def __init__(self, conversation: Conversation, prompt: Prompt, ids: list[int]) -> None:
        last = conversation.messages[-1]
        super().__init__([{"role": last.role, "content": last.content}])
        self.engine_prompt = {"prompt_token_ids": ids, "prompt": prompt.text}


async def preprocess_chat(
    stock: Callable[..., Any], render: Any, request: Any, *args: Any, **options: Any
) -> Preprocessed:
    """On vllm 0.13.0 the arguments are the tokenizer and the messages; later, the messages."""
    has_renderer = hasattr(render, "renderer")
    tokenizer = render.renderer.tokenizer if has_renderer else args[0]
    writer, turn = writer_for(render.model_config), Turn.current()
    try:
        if writer is None:
            skips_special_tokens = getattr(request, "skip_special_tokens", None)
            rendered: Preprocessed = await stock(render, request, *args, **options)
            if turn and turn.reads_reply:
                # Stock's parser turns this off, which lets BOS into the text.
                request.skip_special_tokens = skips_special_tokens
                _after_another_encoder(turn, request, tokenizer, rendered, options)
            return rendered
        written = await _write(writer, render, request, args[-1], tokenizer, options)
    except RequestError as error:
        raise _as_vllm_error(error, has_renderer) from ValueError(error.problem)
    if turn and turn.reads_reply:
        options = {name: None if name in _PARSERS else each for name, each in options.items()}
    if has_renderer:
        return await stock(render, request, written, **options)  # type: ignore[no-any-return]
    if options.get("tool_parser") and request.tool_choice != "none":
        options["tool_parser"](tokenizer).adjust_request(request=request)
    ids = written.engine_prompt["prompt_token_ids"]
    engine_prompt = await render._normalize_prompt_tokens_to_input(request, ids, tokenizer=None)
    engine_prompt["prompt"] = written.engine_prompt["prompt"]
    if getattr(request, "cache_salt", None) is not None:
        engine_prompt["cache_salt"] = request.cache_salt
    return list(written), [engine_prompt]


async def _write(
    writer: PromptWriter, render: Any, request: Any, messages: Any, tokenizer: Any, options: Json
) -> Written:
    turn = Turn.current()
    reads_reply = turn is not None and turn.reads_reply
    body = chat_body(
        render, request, messages, options.get("tool_dicts"), turn.sent if turn else {}
    )
    if not reads_reply and body.get("tool_choice") != "none":
        # Whoever reads the reply forces a call in its own way.
        body.pop("tool_choice", None)
    # /tokenize counts a prompt that does not fit, and one that is to be truncated may be too long.
    is_truncated = getattr(request, "truncate_prompt_tokens", None) is not None
    must_fit = turn and not is_truncated and getattr(request, "truncation", None) != "auto"
    limit = render.model_config.max_model_len if must_fit else None

    def write() -> tuple[Conversation, Prompt, list[int]]:
        conversation = writer.read(body, server_defaults(render))
        if turn and reads_reply and conversation.tools:
            parser = options.get("parser") or options.get("tool_parser")
            # Without a reasoning parser, a grammar would start inside the reasoning.
            may_wait = turn.splits_reasoning or not conversation.thinking
            if parser and may_wait and use_call_grammar(request, parser, tokenizer):
                conversation = replace(conversation, must_call=False)
            elif conversation.must_call:
                drop_answer_format(request)
        # As in the prefix cache, an adapter has its own entries. /tokenize needs no API key, and
        # must not tell what has been sent to the endpoints that do.
        salt = (getattr(request, "cache_salt", None), request.model, turn is not None)
        return conversation, *writer.write(conversation, limit, salt)

    conversation, prompt, ids = await asyncio.to_thread(write)
    if getattr(request, "return_token_strs", None) and len(ids) > _MOST_TOKEN_STRINGS:
        raise RequestError("return_token_strs", f"takes at most {_MOST_TOKEN_STRINGS:,} tokens")
    if must_fit and declares(request, "n") and len(ids) <= render.model_config.max_model_len:
        check_choices(Field(request.n, "n"), len(ids))
    if declares(request, "messages"):
        set_thinking(request, prompt.reply.thinking)
    if turn and reads_reply:
        last = conversation.messages[-1]
        _leave_raw(request)
        turn.prompt_ends(prompt.reply, ids, tokenizer, _echo(last.role, last.content))
    return Written(conversation, prompt, ids)


def _after_another_encoder(
    turn: Turn, request: Any, tokenizer: Any, rendered: Preprocessed, options: Json
) -> None:
    history, (engine_prompt,) = rendered
    may_call = turn.takes_calls and request.tool_choice != "none"
    ending = tokenizer.decode(engine_prompt["prompt_token_ids"][-8:])
    context = ReplyContext(
        thinking=ending.rstrip().endswith(THINK_OPEN),
        tools=read_tools(Field(options["tool_dicts"], "tools")) if may_call else (),
    )
    last = history[-1] if history else {}
    _leave_raw(request)
    echo = _echo(last.get("role"), last.get("content"))
    turn.prompt_ends(context, engine_prompt["prompt_token_ids"], tokenizer, echo)


def _leave_raw(request: Any) -> None:
    """From here on, stock is to add nothing to the text of a chat reply and find no call in it."""
    if declares(request, "messages"):
        request.tool_choice, request.echo = "none", False


def _echo(role: str | None, content: Any) -> str:
    """What `echo` puts before the reply, given the last message."""
    return content if role == "assistant" and isinstance(content, str) else ""


def _as_vllm_error(error: RequestError, has_renderer: bool) -> Exception:
    if not has_renderer:
        # Every caller answers with the error and its cause, joined by a space.
        return ValueError(f"{error.field}:")
    from vllm.exceptions import VLLMValidationError

    return VLLMValidationError(str(error))  # type: ignore[no-any-return]
