"""Serves a Responses request: vllm generates the raw text, and we make the output items."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from contextlib import aclosing
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from openai.types.responses import ResponseFormatTextJSONSchemaConfig
from openai.types.responses.response import IncompleteDetails

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_reply import OutputItems
from dsv4_patch.apis.responses_request import ResponsesTurn, read_responses_request
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.repetition import REPETITION, REPETITION_DETECTED
from dsv4_patch.chat.reply_reader import ReplyReader
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.api_requests import (
    PydanticModel,
    extra_args_of,
    includes_reasoning,
)
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.responses import (
    Context,
    Response,
    ResponseEvent,
    ResponsesRequest,
    ResponsesServing,
    is_response,
    supports_json_mode,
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
from dsv4_patch.patches.frontend._responses_echo import CompletesStream, StreamEvent, completed
from dsv4_patch.patches.frontend._responses_sampling import apply_options, undeclared_options
from dsv4_patch.patches.frontend._responses_store import item_finder, stored_items
from dsv4_patch.patches.frontend._turn import Turn

# For one request. A client chooses the names in them.
_MOST_WARNINGS = 8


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
    # We read the stored conversation, and vllm could not.
    previous, request.previous_response_id = request.previous_response_id, None
    if previous is not None and previous not in serving.response_store:
        return serving._make_not_found_error(previous)

    def read() -> tuple[ResponsesTurn, Json]:
        asked = read_responses_request(sent, stored_items(serving, previous), item_finder(serving))
        if not (turn.parses_reply or asked.toolset.has_only_functions):
            raise RequestError(
                "tools", "must be functions, since vllm's own parsers read the reply"
            )
        return asked, undeclared_options(request, serving.model_config.get_vocab_size())

    try:
        asked, options = await asyncio.to_thread(read)
    except RequestError as error:
        return serving.create_error_response(str(error))
    for each in islice(asked.left_out, _MOST_WARNINGS):
        _warn_once(each)
    turn.set_aside = asked.chat_body
    _json_mode_as_schema(request)
    serving = with_requested_rank(serving, raw_request)
    attributes = vars(turn.without_parsers(serving) if turn.parses_reply else serving)
    stock_class: type = type(serving)
    serving = object.__new__(_subclass(stock_class, turn.parses_reply))
    vars(serving).update(attributes, turn=turn, asked=asked, _options=options, _request=request)
    with turn.as_current():
        response = await stock(serving, request, raw_request)
    if is_stream(response):
        if queued := request.background and serving.response_store.get(request.request_id):
            completed(serving, queued, asked, [])
        return _with_incomplete_event(response)
    is_queued = is_response(response) and response.status == "queued"
    return completed(serving, response, asked, []) if is_queued else response


@lru_cache(maxsize=256)
def _warn_once(left_out: str) -> None:
    logger.warning("/v1/responses: DeepSeek-V4 does not get %.100r. This is logged once.", left_out)


class _OurFields(CompletesStream):
    """Overrides the methods of vllm's serving class that need the fields which we set aside.

    Each request has its own instance.
    """

    engine_client: EngineClient
    _options: Json
    _request: ResponsesRequest
    # None while vllm's own parsers make the output.
    _output: list[Json] | None = None

    def _generate_with_builtin_tools(self, **arguments: Any) -> object:
        # Since the options were read, other patches may have added to these.
        if extra_args := extra_args_of(self._request):
            self._options["vllm_xargs"] = extra_args
        apply_options(self._options, arguments["sampling_params"])
        # vllm's method is a generator, so it would check the options after a stream has begun.
        front_end().check_sampling(self.engine_client, arguments["sampling_params"])
        return super()._generate_with_builtin_tools(**arguments)  # type: ignore[misc]

    async def responses_full_generator(self, *args: Any, **kwargs: Any) -> object:
        response = await super().responses_full_generator(*args, **kwargs)  # type: ignore[misc]
        if not is_response(response):
            return response
        self._correct(response)
        if "kv_transfer_params" in self._options:
            _request, _params, _outputs, context, *_ = args
            response.kv_transfer_params = context.last_output.kv_transfer_params
        return completed(self, response, self.asked, self._output)  # type: ignore[arg-type]

    def _correct(self, response: Response) -> None:
        """Corrects what vllm has worked out from the raw text."""


class _OurOutput(_OurFields):
    """Also overrides the methods that make the output."""

    turn: Turn
    _raise_if_error: Callable[..., None]
    _create_response_logprobs: Callable[..., list[PydanticModel]]
    _finish_reason: str | None = None
    _is_recomputed = False
    _tokens_read = 0

    def _make_response_output_items(
        self, request: ResponsesRequest, output: CompletionOutput, tokenizer: HfTokenizer, **_: Any
    ) -> list[object]:
        """Makes the items, unless a stream has. vllm gets none, as it could not validate some."""
        if self._output is None:
            reader, items = self._reader(request), self._output_items()
            # Making the stream events builds the items. The events themselves are not needed.
            list(self._read(reader, items, request, output, tokenizer))
            self._output = items.whole
        return []

    async def _process_simple_streaming_events(
        self, request: ResponsesRequest, _: object, contexts: AsyncIterable[Context], *rest: Any
    ) -> AsyncGenerator[StreamEvent, None]:
        _context, _model, tokenizer, *_others, numbered = rest
        reader, items = None, self._output_items()
        async for context in contexts:
            # vllm calls the engine only now, and the reader needs the token ids from that call.
            reader = reader or self._reader(request)
            if context.last_output and context.last_output.outputs:
                output = context.last_output.outputs[0]
                self._raise_if_error(output.finish_reason, request.request_id)
                for event in self._read(reader, items, request, output, tokenizer):
                    yield numbered(StreamEvent(**event))
        self._output = items.items

    def _correct(self, response: Response) -> None:
        if self.turn.splits_reasoning:
            response.usage.output_tokens_details.reasoning_tokens = self.turn.reasoning_tokens()
        if self._finish_reason == "length":
            response.status = "incomplete"
            response.incomplete_details = IncompleteDetails(reason="max_output_tokens")
        elif self._finish_reason == REPETITION:
            # The API has no reason for a loop. This one says that the reply is cut off.
            details = {"reason": "max_output_tokens", "stop_cause": REPETITION_DETECTED}
            response.status = "incomplete"
            response.incomplete_details = IncompleteDetails.model_validate(details)
        elif self._is_recomputed:
            response.status = "incomplete"

    def _output_items(self) -> OutputItems:
        return OutputItems(self.asked.toolset, self.asked.wants_summary)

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
def _subclass(stock: type, parses_reply: bool) -> type[Any]:
    return type(stock.__name__, (_OurOutput if parses_reply else _OurFields, stock), {})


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
                yield event.model_copy(update={"type": "response.incomplete"})
            else:
                yield event
