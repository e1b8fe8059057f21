"""Serves a Responses request: vllm generates the raw text, and we make the output items."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from contextlib import aclosing
from functools import cache, partial
from typing import Any
from uuid import uuid4

from openai.types.responses import ResponseFormatTextJSONSchemaConfig, ResponseOutputItem
from openai.types.responses.response import IncompleteDetails
from pydantic import BaseModel, TypeAdapter

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_reply import OutputItems, function_call
from dsv4_patch.apis.responses_request import read_input
from dsv4_patch.apis.tool_input import portable
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.reply_reader import ReplyReader
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.patches._adapters.api_requests import PydanticModel, includes_reasoning
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.responses import (
    Context,
    ResponseEvent,
    ResponsesRequest,
    ResponsesServing,
    call_item,
    has_usage,
    item_as_messages,
    supports_json_mode,
    supports_other_tool_kinds,
    uses_parser_context,
)
from dsv4_patch.patches._adapters.serving import (
    AsyncMethod,
    CompletionOutput,
    EngineClient,
    HttpRequest,
    is_stream,
)
from dsv4_patch.patches.frontend._requested_rank import with_requested_rank
from dsv4_patch.patches.frontend._responses_echo import LateEcho
from dsv4_patch.patches.frontend._turn import Turn

_ITEMS: TypeAdapter[list[ResponseOutputItem]] = TypeAdapter(list[ResponseOutputItem])


class _StreamEvent(BaseModel, extra="allow"):
    type: str
    sequence_number: int = -1


async def create_response(
    stock: AsyncMethod,
    serving: ResponsesServing,
    request: ResponsesRequest,
    raw_request: HttpRequest | None,
    sent: Json,
) -> object:
    """Wraps vllm's `create_responses`. `sent` is the body as the client sent it."""
    turn = Turn.of(serving, is_forced=False)
    if uses_parser_context():
        turn.parses_reply = False
    try:
        turn.set_aside = await asyncio.to_thread(_read_input, serving, request, sent)
    except RequestError as error:
        return serving.create_error_response(str(error))
    turn.set_aside |= {name: sent.get(name) for name in ("reasoning", "thinking", "text")}
    _json_mode_as_schema(request)
    serving = with_requested_rank(serving, raw_request)
    if turn.parses_reply:
        attributes = vars(turn.without_parsers(serving))
        stock_class: type = type(serving)
        serving = object.__new__(_with_our_output(stock_class))
        vars(serving).update(attributes, turn=turn)
    with turn.as_current():
        response = await stock(serving, request, raw_request)
    return _with_incomplete_event(response) if is_stream(response) else response


def _read_input(serving: ResponsesServing, request: ResponsesRequest, sent: Json) -> Json:
    previous = serving.response_store.get(request.previous_response_id)
    return read_input(
        sent,
        request.instructions,
        stored_messages=serving.msg_store.get(previous.id, []) if previous else [],
        stored_output=[item.model_dump() for item in previous.output] if previous else [],
        convert_other=partial(item_as_messages, request),
    )


class _OurOutput(LateEcho):
    """Overrides the methods of vllm's serving class that make the output.

    Each request has its own instance.
    """

    turn: Turn
    engine_client: EngineClient
    _raise_if_error: Callable[..., None]
    _create_response_logprobs: Callable[..., list[PydanticModel]]
    _streamed: list[Json] | None = None
    _finish_reason: str | None = None
    _is_recomputed = False
    _tokens_read = 0

    def _generate_with_builtin_tools(self, **arguments: Any) -> object:
        # vllm's method is a generator, so it would check the options after a stream has begun.
        front_end().check_sampling(self.engine_client, arguments["sampling_params"])
        return super()._generate_with_builtin_tools(**arguments)  # type: ignore[misc]

    def _make_response_output_items(
        self, request: ResponsesRequest, output: CompletionOutput, tokenizer: HfTokenizer, **_: Any
    ) -> list[ResponseOutputItem]:
        if self._streamed is not None:
            return _ITEMS.validate_python(self._streamed)
        reader, items = self._reader(request), _output_items(request)
        # Making the stream events builds the items. The events themselves are not needed.
        list(self._read(reader, items, request, output, tokenizer))
        return _ITEMS.validate_python(items.whole)

    async def _process_simple_streaming_events(
        self, request: ResponsesRequest, _: object, contexts: AsyncIterable[Context], *rest: Any
    ) -> AsyncGenerator[_StreamEvent, None]:
        _context, _model, tokenizer, *_others, numbered = rest
        reader, items = None, _output_items(self.whole_request)
        async for context in contexts:
            # vllm calls the engine only now, and the reader needs the token ids from that call.
            reader = reader or self._reader(request)
            if context.last_output and context.last_output.outputs:
                output = context.last_output.outputs[0]
                self._raise_if_error(output.finish_reason, request.request_id)
                for event in self._read(reader, items, request, output, tokenizer):
                    yield numbered(_StreamEvent(**event))
        self._streamed = items.items

    async def responses_full_generator(self, *args: Any, **kwargs: Any) -> object:
        """Corrects the usage and status in place, so that the stored response changes too."""
        response = await super().responses_full_generator(*args, **kwargs)  # type: ignore[misc]
        if has_usage(response):
            if self.turn.splits_reasoning:
                counted = self.turn.reasoning_tokens()
                response.usage.output_tokens_details.reasoning_tokens = counted
            if self._finish_reason == "length":
                response.status = "incomplete"
                response.incomplete_details = IncompleteDetails(reason="max_output_tokens")
            elif self._is_recomputed:
                response.status = "incomplete"
        return response

    def _reader(self, request: ResponsesRequest) -> ReplyReader:
        return ReplyReader(self.turn.reply_options(request))

    def _read(
        self,
        reader: ReplyReader,
        items: OutputItems,
        request: ResponsesRequest,
        output: CompletionOutput,
        tokenizer: HfTokenizer,
    ) -> Iterator[Json]:
        """Adds one output of the engine to the items, and yields the stream events for it."""
        logprobs = []
        if request.is_include_output_logprobs() and output.logprobs and includes_reasoning(request):
            logprobs = self._create_response_logprobs(
                output.token_ids, output.logprobs, tokenizer, request.top_logprobs
            )
            del logprobs[: max(0, self.turn.tokens_before_answer() - self._tokens_read)]
        self._tokens_read += len(output.token_ids)
        events = reader.read(output.text, output.finish_reason, output.stop_reason)
        yield from items.add(events, [each.model_dump() for each in logprobs])
        if output.finish_reason:
            self._finish_reason, self._is_recomputed = output.finish_reason, reader.is_recomputed
            yield from items.close(is_cut=output.finish_reason != "stop" or reader.is_recomputed)


@cache
def _with_our_output(stock: type) -> type[Any]:
    return type(stock.__name__, (_OurOutput, stock), {})


def _output_items(request: ResponsesRequest) -> OutputItems:
    """Starts the output. vllm makes the call items if there are tools other than functions."""
    has_other_kinds = any(tool.type != "function" for tool in request.tools)
    if has_other_kinds and supports_other_tool_kinds():
        return OutputItems(partial(_stock_call, request))
    return OutputItems(function_call)


def _stock_call(request: ResponsesRequest, name: str, arguments: str) -> Json:
    return call_item(request, f"call_{uuid4().hex}", name, arguments and portable(arguments))


def _json_mode_as_schema(request: ResponsesRequest) -> None:
    """Replaces the format `json_object` with the schema of any object, if vllm needs that."""
    text = request.text
    is_json_mode = text and text.format and text.format.type == "json_object"
    if text and is_json_mode and not supports_json_mode(request):
        text.format = ResponseFormatTextJSONSchemaConfig(
            type="json_schema", name="object", schema={"type": "object"}
        )


async def _with_incomplete_event(
    events: AsyncGenerator[ResponseEvent, None],
) -> AsyncGenerator[object, None]:
    """Ends an incomplete response with `response.incomplete`. Most releases say `completed`.

    The event is renamed only here, because vllm's background runs wait for `response.completed`.
    """
    async with aclosing(events):
        async for event in events:
            if event.type == "response.completed" and event.response.status == "incomplete":
                fields: Json = event.model_dump(by_alias=True) | {"type": "response.incomplete"}
                yield _StreamEvent(**fields)
            else:
                yield event
