"""Serves the endpoints that count a prompt's tokens, and adds those that vllm lacks."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from importlib import import_module
from typing import Any, cast

from dsv4_patch.apis import Json
from dsv4_patch.chat import RequestError
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.seams import Seam, Symbol
from dsv4_patch.patches._adapters.api_requests import ApiRequest, ToolRequest
from dsv4_patch.patches._adapters.grammars import strictness_of
from dsv4_patch.patches._adapters.serving import (
    HttpApp,
    HttpRequest,
    Serving,
    default_template_kwargs,
    max_counted_tokens,
    unified_parser,
)
from dsv4_patch.patches.frontend._call_grammar import call_grammar
from dsv4_patch.patches.frontend._declaration import BEFORE_VALIDATION
from dsv4_patch.patches.frontend._request_body import with_mapped_effort
from dsv4_patch.patches.frontend._turn import Turn
from dsv4_patch.patches.frontend._writer import PromptWriter, writer_for


async def count_prompt(
    serving: Serving, request: ApiRequest, sent: Json, as_chat: Callable[[Json], Json]
) -> Any:
    """Returns the length of the prompt for the body `sent`, or vllm's object for an error."""
    writer = cast(PromptWriter, writer_for(serving.model_config))
    turn = Turn.of(serving, is_forced=False)

    def count() -> int:
        body = with_mapped_effort(serving, as_chat(sent))
        conversation = writer.read(body, default_template_kwargs(serving))
        if conversation.must_call and turn.parses_reply and turn.grammar_config:
            # The end of the prompt depends on whether a grammar forces the call.
            strictness = strictness_of(unified_parser(serving))
            asked = cast(ToolRequest, request)
            grammar = call_grammar(conversation, asked, turn.grammar_config, strictness)
            conversation = replace(conversation, has_call_grammar=bool(grammar))
        _, ids = writer.write(conversation, max_counted_tokens(serving), sent.get("cache_salt"))
        return len(ids)

    try:
        return await serving._check_model(request) or await asyncio.to_thread(count)
    except RequestError as refusal:
        return serving.create_error_response(str(refusal))


def add_endpoint(
    app: HttpApp, path: str, serve: Callable[[ApiRequest, HttpRequest], Awaitable[Any]]
) -> None:
    """Adds an endpoint if we write the prompts. It is behind vllm's middleware and its API key.

    `serve` returns the reply's body as a dict, or vllm's object for an error.
    """
    if writer_for(app.state.vllm_config.model_config) is None:
        return
    from fastapi import Depends, FastAPI, Request
    from fastapi.responses import JSONResponse
    from pydantic import BaseModel

    class CountRequest(BaseModel):
        """Takes the same fields as the endpoint that generates."""

        model: str | None = None

    async def count_tokens(request: CountRequest, raw_request: Request) -> JSONResponse:
        reply = await serve(cast(ApiRequest, request), cast(HttpRequest, raw_request))
        if isinstance(reply, dict):
            return JSONResponse(reply)
        return JSONResponse(reply.model_dump(), reply.error.code)

    place = cast(Symbol, current_overlay().upstream.find(Seam.parse(BEFORE_VALIDATION)))
    read_body = Depends(import_module(place.module).validate_json_request)
    cast(FastAPI, app).post(path, dependencies=[read_body])(count_tokens)
