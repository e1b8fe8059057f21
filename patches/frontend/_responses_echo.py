"""Adds the request's tools and format to the three stream events that repeat them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from dsv4_patch.patches._adapters.responses import ResponsesRequest, repeated_tools


class LateEcho:
    """A mixin that lets vllm make the events without the tools and format, and adds them after.

    vllm would dump them and validate the dump, twice, on the event loop. That takes 0.1 s for 1,000
    tools. Older releases also fail on their own dump of a JSON schema, which breaks the stream.
    """

    whole_request: ResponsesRequest

    async def responses_stream_generator(
        self, request: ResponsesRequest, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[object, None]:
        self.whole_request = request
        tools = repeated_tools(request)
        bare = request.model_copy(update={"tools": [], "text": None})
        events = super().responses_stream_generator(bare, *args, **kwargs)  # type: ignore[misc]
        async with aclosing(events):
            async for event in events:
                # Only some kinds of event hold the response.
                if response := getattr(event, "response", None):
                    response.tools, response.text = tools, request.text
                    # Serialising such an event is slow, so let the other streams run first.
                    await asyncio.sleep(0)
                yield event
