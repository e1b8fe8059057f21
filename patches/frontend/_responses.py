"""Has stock run a Responses request with its parsers out of the way, and makes the output."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from openai.types.responses import ResponseFormatTextJSONSchemaConfig, ResponseOutputItem
from openai.types.responses.response import IncompleteDetails
from pydantic import BaseModel, TypeAdapter
from vllm import envs

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_reply import OutputItems, function_call
from dsv4_patch.apis.tool_input import portable
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.reply_reader import ReplyReader
from dsv4_patch.patches.frontend._responses_echo import LateEcho
from dsv4_patch.patches.frontend._responses_input import read_input, stock_helpers
from dsv4_patch.patches.frontend._sampling_check import check_sampling
from dsv4_patch.patches.frontend._turn import Turn

_ITEMS: TypeAdapter[list[ResponseOutputItem]] = TypeAdapter(list[ResponseOutputItem])


class _Event(BaseModel, extra="allow"):
    type: str
    sequence_number: int = -1


async def create_response(
    stock: Callable[..., Any], serving: Any, request: Any, raw_request: Any, sent: Json
) -> Any:
    turn = Turn.of(serving, is_forced=False)
    # That context runs built-in tools, with stock's parsers.
    turn.reads_reply &= not getattr(envs, "VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT", False)
    try:
        turn.sent = await asyncio.to_thread(read_input, serving, request, sent)
    except RequestError as error:
        return serving.create_error_response(str(error))
    turn.sent |= {name: sent.get(name) for name in ("reasoning", "thinking", "text")}
    _spell_out_json_mode(request)
    if turn.reads_reply:
        attributes = vars(turn.without_parsers(serving))
        stock_class: type = type(serving)
        serving = object.__new__(_with_our_output(stock_class))
        vars(serving).update(attributes, turn=turn)
    with turn.begun():
        response = await stock(serving, request, raw_request)
    return _with_true_ending(response) if hasattr(response, "__aiter__") else response


class _OurOutput(LateEcho):
    turn: Turn
    engine_client: Any
    _raise_if_error: Callable[..., None]
    _create_response_logprobs: Callable[..., Any]
    _streamed: list[Json] | None = None
    _finish_reason: str | None = None
    _is_recomputed = False
    _tokens_read = 0

    def _generate_with_builtin_tools(self, **arguments: Any) -> Any:
        check_sampling(self.engine_client, arguments["sampling_params"])
        return super()._generate_with_builtin_tools(**arguments)  # type: ignore[misc]

    def _make_response_output_items(
        self, request: Any, output: Any, tokenizer: Any, **_: Any
    ) -> list[Any]:
        if self._streamed is not None:
            return _ITEMS.validate_python(self._streamed)
        reader, items = self._reader(request), _items(request)
        # Only the items are wanted, and making the events is what builds them.
        list(self._read(reader, items, request, output, tokenizer))
        return _ITEMS.validate_python(items.whole)

    async def _process_simple_streaming_events(
        self, request: Any, _: Any, contexts: Any, *rest: Any
    ) -> AsyncGenerator[Any, None]:
        _context, _model, tokenizer, *_others, numbered = rest
        reader, items = self._reader(request), _items(self.whole_request)
        async for context in contexts:
            if context.last_output and context.last_output.outputs:
                output = context.last_output.outputs[0]
                self._raise_if_error(output.finish_reason, request.request_id)
                for event in self._read(reader, items, request, output, tokenizer):
                    yield numbered(_Event(**event))
        self._streamed = items.items

    async def responses_full_generator(self, *args: Any, **kwargs: Any) -> Any:
        """The store holds the same object, so it is put right there too."""
        response = await super().responses_full_generator(*args, **kwargs)  # type: ignore[misc]
        if getattr(response, "usage", None):
            if self.turn.splits_reasoning:
                counted = self.turn.reasoning_tokens()
                response.usage.output_tokens_details.reasoning_tokens = counted
            if self._finish_reason == "length":
                response.status = "incomplete"
                response.incomplete_details = IncompleteDetails(reason="max_output_tokens")
            elif self._is_recomputed:
                response.status = "incomplete"
        return response

    def _reader(self, request: Any) -> ReplyReader:
        return ReplyReader(self.turn.reply_options(request))

    def _read(
        self, reader: ReplyReader, items: OutputItems, request: Any, output: Any, tokenizer: Any
    ) -> Any:
        logprobs = []
        is_hidden = not getattr(request, "include_reasoning", True)
        if request.is_include_output_logprobs() and output.logprobs and not is_hidden:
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
def _with_our_output(stock: type) -> Any:
    return type(stock.__name__, (_OurOutput, stock), {})


def _items(request: Any) -> OutputItems:
    """Custom tools, namespaces and tool search are known only to the releases that list them."""
    has_other_kinds = any(tool.type != "function" for tool in request.tools)
    knows_them = hasattr(stock_helpers(), "build_responses_tool_call_name_map")
    return OutputItems(
        partial(_stock_call, request) if has_other_kinds and knows_them else function_call
    )


def _stock_call(request: Any, name: str, arguments: str) -> Json:
    arguments = arguments and portable(arguments)
    call = SimpleNamespace(id=f"call_{uuid4().hex}", name=name, arguments=arguments)
    (item,) = stock_helpers().build_response_output_items(None, None, [call], tools=request.tools)
    return dict(item.model_dump(by_alias=True, exclude_none=True))


def _spell_out_json_mode(request: Any) -> None:
    """Before 0.26.0, vllm ignores or refuses `json_object` here."""
    is_json_mode = request.text and getattr(request.text.format, "type", None) == "json_object"
    if is_json_mode and not hasattr(request, "extract_structured_outputs"):
        request.text.format = ResponseFormatTextJSONSchemaConfig(
            type="json_schema", name="object", schema={"type": "object"}
        )


async def _with_true_ending(events: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """Most releases end every stream with `completed`. A background run waits for that name."""
    async with aclosing(events):
        async for event in events:
            if event.type == "response.completed" and event.response.status == "incomplete":
                event = _Event(**event.model_dump(by_alias=True) | {"type": "response.incomplete"})
            yield event
