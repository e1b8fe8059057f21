"""Has stock answer a chat completion with raw text, and parses the response that it makes."""

import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.apis.chat_stream import StreamRewriter
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.reply_reader import ReplyOptions
from dsv4_patch.chat.request import read_thinking
from dsv4_patch.patches.frontend._request_body import request_fields, server_defaults
from dsv4_patch.patches.frontend._set_aside import take_back
from dsv4_patch.patches.frontend._turn import Turn, set_thinking
from dsv4_patch.patches.frontend._writer import writer_for

# With this, the release's proxy resumes a recomputed reply from its ids. Others begin it again.
_ID_PROXY = "vllm_ascend.patch.recompute_proxy"


async def create_chat_completion(
    stock: Callable[..., Any], serving: Any, request: Any, raw_request: Any = None
) -> Any:
    turn = Turn.of(serving, is_forced=request.tool_choice not in ("auto", "none", None))
    turn.sent = take_back(request)
    if not turn.reads_reply:
        try:
            _tell_stocks_parsers(serving, request, turn)
        except RequestError as error:
            return serving.create_error_response(str(error))
        with turn.begun():
            return await stock(serving, request, raw_request)
    is_vllm_0_13 = not hasattr(serving, "renderer")
    # Logprobs and ids would spell the reasoning out, so newer releases withhold them.
    hides_tokens = turn.splits_reasoning and not request.include_reasoning and not is_vllm_0_13
    raw = request.model_copy(update={"logprobs": False} if hides_tokens else {})
    with turn.begun():
        response = await stock(turn.without_parsers(serving), raw, raw_request)
    if not (hasattr(response, "__aiter__") or hasattr(response, "choices")):
        return response
    # That proxy asks for the ids, and takes them out again.
    may_be_resumed = turn.recomputes and request.return_token_ids and _ID_PROXY in sys.modules
    options = replace(
        turn.reply_options(request),
        hides_token_ids=hides_tokens and not may_be_resumed,
        holds_calls=turn.recomputes and request.stream and not may_be_resumed,
    )
    if is_vllm_0_13 and turn.splits_reasoning:
        options = replace(options, reasoning_fields=("reasoning", "reasoning_content"))
    if hasattr(response, "__aiter__"):
        return parsed_stream(response, options, turn)
    return parsed_response(response, turn, lambda index: ChoiceParser(options, index))


def parsed_response(response: Any, turn: Turn, parser_of: Callable[[int], ChoiceParser]) -> Any:
    response.choices = [
        choice.model_validate(parser_of(choice.index).whole(choice.model_dump()))
        for choice in response.choices
    ]
    usage = _with_reasoning_tokens(turn, response.usage.model_dump())
    response.usage = response.usage.model_validate(usage)
    return response


async def parsed_stream(
    lines: AsyncGenerator[str, None], options: ReplyOptions, turn: Turn
) -> AsyncGenerator[str, None]:
    rewrite = StreamRewriter(options, partial(_with_reasoning_tokens, turn)).rewrite
    async with aclosing(lines):
        async for line in lines:
            for rewritten in rewrite(line):
                yield rewritten


def _with_reasoning_tokens(turn: Turn, usage: Json, choice: int | None = None) -> Json:
    if not turn.splits_reasoning:
        return usage
    first = turn.generations[0]
    counted = turn.reasoning_tokens() if choice is None else first.reasoning_tokens[choice]
    # The count is ahead of a stream's first chunks. A proxy adds the resumed tokens to the total.
    details = {"reasoning_tokens": min(counted, usage["completion_tokens"] + first.resumed_length)}
    return {**usage, "completion_tokens_details": details}


def _tell_stocks_parsers(serving: Any, request: Any, turn: Turn) -> None:
    """They are made before the prompt is, and would judge the thinking mode in their own way."""
    if writer := writer_for(serving.model_config):
        body = Field(request_fields(request) | turn.sent)
        thinking, _ = read_thinking(body, writer.defaults(server_defaults(serving)))
        set_thinking(request, thinking)
