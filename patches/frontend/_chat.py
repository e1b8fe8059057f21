"""Serves a chat completion: vllm generates the raw text, and we parse its response."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.apis.chat_stream import StreamRewriter
from dsv4_patch.apis.set_aside import take_back
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.reply_reader import ReplyOptions
from dsv4_patch.chat.request import read_thinking
from dsv4_patch.patches._adapters.api_requests import ChatRequest, forces_a_call
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.serving import (
    AsyncMethod,
    ChatResponse,
    EngineServing,
    HttpRequest,
    choice_like,
    default_template_kwargs,
    is_chat_response,
    is_stream,
    proxy_resumes_from_ids,
)
from dsv4_patch.patches.frontend._request_body import (
    prompt_fields,
    set_thinking,
    with_mapped_effort,
)
from dsv4_patch.patches.frontend._turn import Turn
from dsv4_patch.patches.frontend._writer import writer_for


async def create_chat_completion(
    stock: AsyncMethod,
    serving: EngineServing,
    request: ChatRequest,
    raw_request: HttpRequest | None = None,
) -> object:
    turn = Turn.of(serving, is_forced=forces_a_call(request))
    turn.set_aside = take_back(request.chat_template_kwargs)
    if not turn.parses_reply:
        try:
            _set_thinking_early(serving, request, turn)
        except RequestError as error:
            return serving.create_error_response(str(error))
        with turn.as_current():
            return await stock(serving, request, raw_request)
    # Logprobs and token ids would reveal the reasoning that the client asked not to get.
    hides_reasoning = turn.splits_reasoning and not request.include_reasoning
    hides_tokens = hides_reasoning and front_end().hides_reasoning_tokens
    raw = request.model_copy(update={"logprobs": False} if hides_tokens else {})
    with turn.as_current():
        response = await stock(turn.without_parsers(serving), raw, raw_request)
    if is_stream(response):
        return parsed_stream(response, _reply_options(request, turn, hides_tokens), turn)
    if is_chat_response(response):
        options = _reply_options(request, turn, hides_tokens)
        return parsed_response(response, turn, lambda index: ChoiceParser(options, index))
    return response


def parsed_response(
    response: ChatResponse, turn: Turn, parser_of: Callable[[int], ChoiceParser]
) -> ChatResponse:
    response.choices = [
        choice_like(choice, parser_of(choice.index).whole(choice.model_dump()))
        for choice in response.choices
    ]
    usage = turn.with_reasoning_tokens(response.usage.model_dump())
    response.usage = response.usage.model_validate(usage)
    return response


async def parsed_stream(
    lines: AsyncGenerator[str, None], options: ReplyOptions, turn: Turn
) -> AsyncGenerator[str, None]:
    rewrite = StreamRewriter(options, turn.streamed_usage).rewrite
    async with aclosing(lines):
        async for line in lines:
            for rewritten in rewrite(line):
                yield rewritten


def _reply_options(request: ChatRequest, turn: Turn, hides_tokens: bool) -> ReplyOptions:
    # A proxy that resumes replies asks for the token ids, and removes them before the client.
    may_be_resumed = turn.may_recompute and request.return_token_ids and proxy_resumes_from_ids()
    return replace(
        turn.reply_options(request),
        hides_token_ids=hides_tokens and not may_be_resumed,
        holds_calls=turn.may_recompute and request.stream and not may_be_resumed,
    )


def _set_thinking_early(serving: EngineServing, request: ChatRequest, turn: Turn) -> None:
    """Tells vllm's parsers whether the model will think.

    vllm creates them before the prompt is written, and they would decide by their own rules.
    """
    if writer := writer_for(serving.model_config):
        body = Field(with_mapped_effort(serving, prompt_fields(request) | turn.set_aside))
        thinking, _ = read_thinking(body, writer.defaults(default_template_kwargs(serving)))
        set_thinking(request, thinking)
