"""Completes each of vllm's responses with what we kept from vllm, and stores the conversation."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache
from typing import Any

from pydantic import BaseModel, create_model

from dsv4_patch.apis import Json
from dsv4_patch.apis.responses_request import REPEATED, ResponsesTurn
from dsv4_patch.patches._adapters.responses import Response, ResponsesRequest, ResponsesServing
from dsv4_patch.patches.frontend._responses_store import store_response


class StreamEvent(BaseModel, extra="allow"):
    type: str
    sequence_number: int = -1


def completed(
    serving: ResponsesServing, response: Response, asked: ResponsesTurn, output: list[Json] | None
) -> Response:
    """Returns a copy of vllm's response with our fields, which also replaces it in the store.

    `output` is None if vllm has made the output.
    """
    if output is None:
        output = [item.model_dump(by_alias=True) for item in response.output]
    stock: type = type(response)
    ours: Response = _widened(stock).model_construct(
        **dict(response) | asked.repeated | {"output": output}
    )
    if serving.response_store.get(response.id) is response:
        store_response(serving, ours, asked.items)
    return ours


@cache
def _widened(stock: type[BaseModel]) -> Any:
    """Returns a subclass of vllm's response class that holds any tools and items, as plain JSON.

    The `openai` package of an older release lacks some kinds. It must be a subclass, because vllm's
    router recognises a response by its class.
    """
    fields: Any = dict.fromkeys(("tools", "output", *REPEATED), (Any, ...))
    return create_model(stock.__name__, __base__=stock, **fields)


class CompletesStream:
    """A mixin that gives our fields to the stream events that hold the response."""

    asked: ResponsesTurn

    async def responses_stream_generator(
        self, request: ResponsesRequest, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[object, None]:
        # Older releases fail on their own dump of a JSON schema, which breaks the stream.
        bare = request.model_copy(update={"text": None})
        events = super().responses_stream_generator(bare, *args, **kwargs)  # type: ignore[misc]
        async with aclosing(events):
            async for event in events:
                if isinstance(event, StreamEvent) or "response" not in vars(event):
                    yield event
                    continue
                # Serialising such an event is slow, so let the other streams run first.
                await asyncio.sleep(0)
                response = event.response
                if response.status == "in_progress":
                    response = completed(self, response, self.asked, [])  # type: ignore[arg-type]
                yield StreamEvent(**dict(event) | {"response": response})
