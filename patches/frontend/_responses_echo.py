"""The tools and the format that a streamed response repeats in three of its events."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any


class LateEcho:
    """Has stock make the events without them, and puts them in afterwards.

    Stock dumps them and validates the dump, twice and on the event loop. That takes 0.1 s for 1,000
    tools, and older releases fail on their own dump of a JSON schema, which cuts the stream.
    """

    whole_request: Any

    async def responses_stream_generator(
        self, request: Any, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        self.whole_request = request
        tools = request.template_tools() if hasattr(request, "template_tools") else request.tools
        bare = request.model_copy(update={"tools": [], "text": None})
        events = super().responses_stream_generator(bare, *args, **kwargs)  # type: ignore[misc]
        async with aclosing(events):
            async for event in events:
                if response := getattr(event, "response", None):
                    response.tools, response.text = tools, request.text
                    # Writing such an event takes a while, so other streams get a turn first.
                    await asyncio.sleep(0)
                yield event
